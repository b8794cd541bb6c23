"""What a method may ask of an engine, however the weights are sharded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from metalearn.config.settings import StageSettings
from metalearn.data.corpus import Batch
from metalearn.engine.mesh import Mesh
from metalearn.model.layers import freeze, rate_factors
from metalearn.model.network import Network, Weights

ADAM_BETA2 = 0.999

Flat = list[Tensor]
"""A number for each of this rank's master weights, laid out like `Engine.weights`."""


@dataclass(frozen=True)
class Piece:
    """The part of one parameter that this rank holds: which flat tensor it is in, and where on each side."""

    flat: int
    in_flat: slice
    in_parameter: slice


State = dict[str, Flat | Tensor]
"""What a checkpoint holds: sharded buffers, and small tensors that every rank of a group has whole."""


@dataclass(frozen=True)
class Moments:
    """Adam's running averages, and its step count for each flat tensor: a head counts only the steps that use it."""

    first: Flat
    second: Flat
    steps: Tensor

    def named(self, prefix: str) -> State:
        return {
            f"{prefix}-first": self.first,
            f"{prefix}-second": self.second,
            f"{prefix}-steps": self.steps,
        }

    def reset(self) -> None:
        for tensor in (*self.first, *self.second, self.steps):
            tensor.zero_()


class Engine(ABC):
    forward: Callable[[Batch, str], tuple[Tensor, Tensor]]
    weights: Flat
    """This rank's share of the fp32 master weights, but for frozen ones. Call `refresh` after changing them."""
    _pieces: dict[str, Piece]

    def __init__(self, network: Network, mesh: Mesh, settings: StageSettings) -> None:
        self.network, self.mesh = network, mesh
        if settings.frozen_layers is not None:
            freeze(network.hf_model, settings.frozen_layers)
        self._parameters = {
            name: one for name, one in network.hf_model.named_parameters() if one.requires_grad
        }
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._frozen = {
            name: one for name, one in network.weights().items() if name not in self._parameters
        }

    @abstractmethod
    def step(self, loss: Tensor, lr: float, head: str) -> None:
        """One clipped AdamW step on the sum of `loss` over the group's ranks, which all used `head`.

        Other heads get no gradient, as in plain torch. A zero one would let momentum and decay move them.
        """

    @abstractmethod
    def accumulate(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to that of the next step."""

    @abstractmethod
    def use_moments(self, moments: Moments) -> None: ...

    @abstractmethod
    def refresh(self) -> None:
        """Make the next forward pass use the master weights as they are now."""

    def changing(self, *flats: Flat) -> Iterator[list[Tensor]]:
        """Matching stretches of the master weights and of `flats`, to change in place. It refreshes what is changed."""
        yield from (
            [weights.detach(), *others]
            for weights, *others in zip(self.weights, *flats, strict=True)
        )
        self.refresh()

    def close(self) -> None:
        """Release what would outlive the engine."""

    def zeros(self) -> Flat:
        return [torch.zeros_like(flat) for flat in self.weights]

    def new_moments(self) -> Moments:
        """Fresh Adam state, which is in use from now on."""
        moments = Moments(self.zeros(), self.zeros(), self.weights[0].new_zeros(len(self.weights)))
        self.use_moments(moments)
        return moments

    def model(self, trained: Flat | None = None) -> Weights:
        """The frozen weights, with `trained` or else the present ones. Every rank of the group must call this."""
        return self._frozen | self.gather(trained or self.weights)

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
    """Each becomes one flat tensor: the matrices and the vectors, of each rate and of each head that may rest."""
    factors = (
        rate_factors(network.hf_model, settings.layer_decay) if settings.layer_decay < 1 else {}
    )
    groups: dict[tuple[str | None, bool, float], list[Tensor]] = {}
    for name, parameter in network.hf_model.named_parameters():
        if parameter.requires_grad:
            head = network.head_of(name)
            factor = settings.reasoning_lr_factor if head == "reasoning" else factors.get(name, 1.0)
            groups.setdefault((head, parameter.ndim > 1, factor), []).append(parameter)
    return [
        {
            "params": members,
            "head": head,
            "weight_decay": settings.weight_decay if decays else 0.0,
            "lr_factor": factor,
        }
        for (head, decays, factor), members in groups.items()
    ]
