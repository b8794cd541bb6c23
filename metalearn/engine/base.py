"""An engine steps an optimiser on one task group's weights, however they are sharded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from metalearn.config.settings import StageSettings
from metalearn.data.corpus import Batch
from metalearn.engine.loss_scale import LossScaler
from metalearn.engine.mesh import Mesh
from metalearn.engine.optimizer import Flat, Moments, State
from metalearn.engine.sharded import Parts, ReadPart
from metalearn.model.layers import freeze
from metalearn.model.lora import merged_weight
from metalearn.model.network import Network, Weights
from metalearn.model.tensor_files import WHOLE


@dataclass(frozen=True)
class Piece:
    """The part of a parameter that this rank holds, and where it lies in a flat tensor."""

    flat: int
    in_flat: slice
    in_parameter: slice


__all__ = ["Engine", "Flat", "Moments", "Piece", "State"]


class Engine(ABC):
    """What the plain engine and the ZeRO engine both do. Methods reach it through `Learner`."""

    forward: Callable[[Batch, str], tuple[Tensor, Tensor]]
    weights: Flat
    """This rank's shard of the trainable fp32 weights. Call `refresh` after changing them."""
    _pieces: dict[str, Piece]

    def __init__(self, network: Network, mesh: Mesh, settings: StageSettings) -> None:
        self.network, self.mesh = network, mesh
        self._keeps_first_moment = settings.adam_moments == 2
        self.scaler = LossScaler(torch.float32, mesh.world.device)
        """An engine that can run in fp16 replaces this with one for its own precision."""
        if settings.freezes_encoder:
            network.hf_model.base_model.requires_grad_(False)
        elif settings.frozen_layers is not None:
            freeze(network.hf_model, settings.frozen_layers)
        self._parameters = {
            name: one for name, one in network.hf_model.named_parameters() if one.requires_grad
        }
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self.all_shapes = {name: weight.shape for name, weight in network.weights().items()}
        """Those of the frozen weights too."""
        self._frozen = {
            name: one for name, one in network.weights().items() if name not in self._parameters
        }

    @abstractmethod
    def step(self, loss: Tensor, lr: float, head: str) -> None:
        """One clipped AdamW step on the sum of `loss` over the group's ranks, which all used
        `head`."""

    @abstractmethod
    def accumulate(self, loss: Tensor) -> None:
        """Add the gradient of `loss` to that of the next step."""

    @abstractmethod
    def use_moments(self, moments: Moments) -> None: ...

    @abstractmethod
    def refresh(self) -> None:
        """Make the next forward pass use the master weights as they are now."""

    def changing(self, *flats: Flat) -> Iterator[list[Tensor]]:
        """Yield matching slices of the master weights and of `flats`, to be changed in place.

        The forward pass sees the changes once the iterator is exhausted.
        """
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
        first = self.zeros() if self._keeps_first_moment else []
        moments = Moments(first, self.zeros(), self.weights[0].new_zeros(len(self.weights)))
        self.use_moments(moments)
        return moments

    def model(self, trained: Flat | None = None) -> Weights:
        """Return the whole model: the frozen weights, plus `trained` or else the current ones.

        Every rank must call this. Under LoRA, each matrix has its update merged in, in fp32, and
        its factors are there too.
        """
        return self.read_model(lambda name, part: self._joined(name, trained).flatten()[part].cpu())

    def read_model(self, read: ReadPart) -> Weights:
        """Weights like those of `model`, with the trained ones from `read`."""
        trained = {name: read(name, WHOLE).view(shape) for name, shape in self._shapes.items()}
        hf_model, weights = self.network.hf_model, self._frozen | trained
        return {name: merged_weight(hf_model, name, weights.__getitem__) for name in weights}

    def is_trained(self, name: str) -> bool:
        return name in self._shapes

    def parts(self, flats: Flat) -> Parts:
        """This rank's part of each parameter, in `flats`."""
        return {
            name: (piece.in_parameter.start or 0, flats[piece.flat][piece.in_flat].detach())
            for name, piece in self._pieces.items()
        }

    @torch.no_grad()
    def fill(self, flats: Flat, read: ReadPart) -> None:
        """Read this rank's part of each parameter into `flats`."""
        for name, piece in self._pieces.items():
            flats[piece.flat][piece.in_flat] = read(name, piece.in_parameter)

    def scatter(self, whole: Mapping[str, Tensor], flats: Flat) -> None:
        self.fill(flats, lambda name, part: whole[name].flatten()[part])

    @torch.no_grad()
    def _joined(self, name: str, trained: Flat | None) -> Tensor:
        """One whole parameter, from the shards of `trained` or else of the weights."""
        flats, shape = trained or self.weights, self._shapes[name]
        tensor = flats[0].new_zeros(shape.numel())
        if piece := self._pieces.get(name):
            tensor[piece.in_parameter] = flats[piece.flat][piece.in_flat]
        return self.mesh.sum_over_shards(tensor).view(shape)
