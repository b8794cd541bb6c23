"""What a method may ask of an engine, however the weights are sharded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from metalearn.config.settings import StageSettings
from metalearn.data.corpus import Batch
from metalearn.engine.mesh import Mesh
from metalearn.model.network import Network, Weights

Flat = list[Tensor]
"""A number for each of this rank's master weights, laid out like `Engine.weights`."""


@dataclass(frozen=True)
class Piece:
    """The part of one parameter that this rank holds: which flat tensor it is in, and where on each side."""

    flat: int
    in_flat: slice
    in_parameter: slice


@dataclass(frozen=True)
class Moments:
    """Adam's running averages."""

    first: Flat
    second: Flat

    def named(self, prefix: str) -> dict[str, Flat]:
        return {f"{prefix}-first": self.first, f"{prefix}-second": self.second}

    def reset(self) -> None:
        for tensor in (*self.first, *self.second):
            tensor.zero_()


class Engine(ABC):
    forward: Callable[[Batch], tuple[Tensor, Tensor]]
    weights: Flat
    """This rank's share of the fp32 master weights. Call `refresh` after changing them."""
    _pieces: dict[str, Piece]
    _optimizer: torch.optim.AdamW

    def __init__(self, network: Network, mesh: Mesh) -> None:
        self.mesh = mesh
        self._shapes = {name: parameter.shape for name, parameter in network.stock.named_parameters()}

    @abstractmethod
    def _descend(self, loss: Tensor) -> None: ...

    @abstractmethod
    def refresh(self) -> None:
        """Make the next forward pass use the master weights as they are now."""

    def close(self) -> None:  # noqa: B027
        """Release what would outlive the engine."""

    def step(self, loss: Tensor, lr: float) -> None:
        """One clipped AdamW step on the sum of `loss` over the group's ranks."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._descend(loss)

    def zeros(self) -> Flat:
        return [torch.zeros_like(flat) for flat in self.weights]

    def new_moments(self) -> Moments:
        return Moments(self.zeros(), self.zeros())

    def use_moments(self, moments: Moments, steps_taken: int) -> None:
        """Have Adam read and update `moments` from now on."""
        for flat, first, second in zip(self.weights, moments.first, moments.second, strict=True):
            step = torch.full((), steps_taken, dtype=torch.float32, device=flat.device)
            self._optimizer.state[flat] = {"step": step, "exp_avg": first, "exp_avg_sq": second}

    @torch.no_grad()
    def gather(self, flats: Flat) -> Weights:
        """Whole tensors by name, with no trace of the layout. Every rank of the group must call this."""
        whole = {}
        for name, shape in self._shapes.items():
            tensor = flats[0].new_zeros(shape.numel())
            if piece := self._pieces.get(name):
                tensor[piece.in_parameter] = flats[piece.flat][piece.in_flat]
            whole[name] = self.mesh.sum_over_shards(tensor).view(shape).cpu()
        return whole

    @torch.no_grad()
    def scatter(self, whole: Mapping[str, Tensor], flats: Flat) -> None:
        for name, piece in self._pieces.items():
            flats[piece.flat][piece.in_flat] = whole[name].flatten()[piece.in_parameter]


def parameter_groups(network: Network, settings: StageSettings) -> list[dict[str, Any]]:
    parameters = list(network.parameters())
    return [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]


def adamw(groups: list[dict[str, Any]], settings: StageSettings) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, lr=settings.lr, eps=settings.adam_epsilon, fused=True)
