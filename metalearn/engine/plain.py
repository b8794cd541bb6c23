"""The engine for a group of one rank: plain torch, on flat buffers."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from metalearn.config.settings import StageSettings
from metalearn.data.corpus import Batch
from metalearn.engine.base import Engine, Piece
from metalearn.engine.chunks import Chunk, Update, block_norms, cut_into_chunks
from metalearn.engine.loss_scale import LossScaler
from metalearn.engine.mesh import Mesh
from metalearn.engine.optimizer import BLOCK, Flat, Moments, is_stepped, parameter_groups
from metalearn.engine.upcast import Upcast
from metalearn.model.network import Network

# On a CPU the update is memory-bound, so each chunk is finished while it is in the cache.
# The size is a multiple of `BLOCK`, so that no chunk holds only padding.
_CHUNK = {"cpu": 2**19, "cuda": 2**40}


@dataclass(frozen=True)
class GradientSize:
    """What AdamW needs to know of a gradient. As tensors, these save a pass and a host read."""

    norms: Tensor
    """Those of its blocks on a CPU, and of its parameter groups elsewhere."""
    divisor: Tensor | None = None
    """What unscales and clips it."""
    overflow: Tensor | None = None
    """In fp16, 1 if the step must be skipped."""


class PlainEngine(Engine):
    """Keeps all the weights on this rank, and updates them a cache-sized chunk at a time."""

    def __init__(
        self, network: Network, mesh: Mesh, settings: StageSettings, dtype: torch.dtype
    ) -> None:
        super().__init__(network, mesh, settings)
        self.forward, self._settings = network, settings
        self.scaler = LossScaler(dtype, mesh.world.device)
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._groups = parameter_groups(network, settings)
        self.weights, self._pieces = [], {}
        for index, group in enumerate(self._groups):
            end = 0
            for parameter in group["params"]:
                size = parameter.numel()
                self._pieces[names[parameter]] = Piece(index, slice(end, end + size), slice(None))
                end += -(-size // BLOCK) * BLOCK
            self.weights.append(torch.zeros(end, device=mesh.world.device))
        self.scatter(self._parameters, self.weights)
        # In fp32, these are the master weights themselves.
        self._working = [flat.to(dtype) for flat in self.weights]
        for name, view in self.views(self._working).items():
            self._parameters[name].data = view
        for name, frozen in self._frozen.items():
            network.hf_model.get_parameter(name).data = frozen.to(dtype)
        network.to(mesh.world.device)
        self._on_cpu, self.is_accumulating = mesh.world.device.type == "cpu", False
        chunk_size = _CHUNK[mesh.world.device.type]
        self._chunks = list(cut_into_chunks(self.weights, self._pieces, chunk_size))

    def twin(self) -> PlainEngine:
        """An engine for a copy of the network, which shares the frozen weights and the loss scale.

        Its trained weights are to be set by the caller.
        """
        frozen = {id(one): one for one in self.network.parameters() if not one.requires_grad}
        network = copy.deepcopy(self.network, frozen)
        twin = PlainEngine(network, self.mesh, self._settings, self._working[0].dtype)
        twin.scaler = self.scaler
        return twin

    def share_frozen_weights(self, other: PlainEngine) -> None:
        """Use `other`'s frozen weights, from the same model, and let go of our copy of them."""
        ours, theirs = self.network.hf_model, other.network.hf_model
        words = ours.get_input_embeddings().weight  # each holds the rows that its own data needs
        for name in self._frozen:
            if (parameter := ours.get_parameter(name)) is not words:
                parameter.data = theirs.get_parameter(name).data

    def views(self, flats: Flat) -> dict[str, Tensor]:
        """Each parameter's part of `flats`. With one rank in the group, that is all of it."""
        return {
            name: flats[piece.flat][piece.in_flat].view(self._shapes[name])
            for name, piece in self._pieces.items()
        }

    def forward_with(
        self, weights: Mapping[str, Tensor], batch: Batch, head: str
    ) -> tuple[Tensor, Tensor]:
        """A forward pass under other fp32 weights, through which gradients reach them."""
        working = {
            f"hf_model.{name}": weight.to(self._working[0].dtype)
            for name, weight in weights.items()
        }
        # A graph would use the model's own weights, and FlashAttention has no second derivative.
        kernels, self.network.backbone.kernels = self.network.backbone.kernels, "packed"
        try:
            with Upcast() if self.scaler.enabled else nullcontext():
                return torch.func.functional_call(self.network, working, (batch, head))
        finally:
            self.network.backbone.kernels = kernels

    def use_moments(self, moments: Moments) -> None:
        self._moments = moments

    @functools.cached_property
    def gradients(self) -> Flat:
        """While `is_accumulating`, the sum so far, in fp32 and times the loss scale."""
        return self.zeros()

    @functools.cached_property
    def _gradient_views(self) -> dict[str, Tensor]:
        return self.views(self.gradients)

    def accumulate(self, loss: Tensor, weights: Mapping[str, Tensor] | None = None) -> None:
        """Add the gradient of `loss` for the parameters, or for `weights` that replaced them."""
        self._add_gradients(_gradients(self.scaler.scaled(loss), weights or self._parameters))

    def _add_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        if not self.is_accumulating and len(gradients) < len(self._parameters):
            torch.foreach.zero_(self.gradients)
        # The first gradient is copied: with mixed precisions, copy_ is one kernel and add_ is not.
        combine = torch.foreach.add_ if self.is_accumulating else torch.foreach.copy_
        combine([self._gradient_views[name] for name in gradients], list(gradients.values()))
        self.is_accumulating = True

    def apply_gradients(self, lr: float, heads: Collection[str]) -> None:
        """One clipped AdamW step on what all task groups have accumulated."""
        if not self.is_accumulating:
            torch.foreach.zero_(self.gradients)
        self.mesh.sum_over_groups(self.gradients)
        self.step_on_stored(self._stored_size(), lr, heads)

    def step(self, loss: Tensor, lr: float, head: str) -> None:
        self.step_on(_gradients(self.scaler.scaled(loss), self._parameters), lr, head)

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """The trained parameters of the network, in the precision that it runs in."""
        return self._parameters

    def step_on(self, gradients: Mapping[str, Tensor], lr: float, head: str) -> None:
        """`step`, given the scaled loss's gradient for each of `parameters`."""
        if self.is_accumulating or self.scaler.enabled or not self._on_cpu:
            self._add_gradients(gradients)
            self.step_on_stored(self._stored_size(), lr, [head])
            return
        # Each chunk is converted in its turn, so the whole gradient is never held in fp32.
        flattened = {name: gradient.reshape(-1) for name, gradient in gradients.items()}
        size = self._size(block_norms([flattened[name] for name in self._pieces]))
        self._update(lambda chunk: chunk.of_parameters(flattened), size, lr, [head])

    def store_gradient(self, loss: Tensor, weights: Mapping[str, Tensor]) -> GradientSize:
        """The first half of `step`, which a CUDA graph can hold. It changes only `gradients`."""
        self.accumulate(loss, weights)
        self.is_accumulating = False
        return self._stored_size()

    def step_on_stored(self, size: GradientSize, lr: float, heads: Collection[str]) -> None:
        """The second half: one clipped AdamW step on what `gradients` holds."""
        self._update(lambda chunk: chunk.of(self.gradients), size, lr, heads)

    def changing(self, *flats: Flat) -> Iterator[list[Tensor]]:
        for chunk in self._chunks:
            yield [chunk.of(flat) for flat in (self.weights, *flats)]
            self._refresh(chunk)

    def refresh(self) -> None:
        for chunk in self._chunks:
            self._refresh(chunk)

    def _refresh(self, chunk: Chunk) -> None:
        if self._working[chunk.flat] is not self.weights[chunk.flat]:
            chunk.of(self._working).copy_(chunk.of(self.weights))

    def _update(
        self,
        gradient: Callable[[Chunk], Tensor],
        size: GradientSize,
        lr: float,
        heads: Collection[str],
    ) -> None:
        divisor, overflow, moving = size.divisor, size.overflow, None
        if self._on_cpu and not overflow:
            by_flat = (size.norms != 0).split([len(flat) // BLOCK for flat in self.weights])
            moving = self._moments.moving_blocks([one.numpy() for one in by_flat])
        for chunk in self._chunks:
            group = self._groups[chunk.flat]
            if is_stepped(group, heads):
                update = Update(self._moments, group, lr * group["lr_factor"], divisor, overflow)
                if moving and (blocks := chunk.few_of(moving)) is not None:
                    update.apply_to_blocks(chunk, self.weights, gradient(chunk), blocks)
                else:
                    update.apply(chunk, self.weights, gradient(chunk))
                self._refresh(chunk)
        self.is_accumulating = False

    def _stored_size(self) -> GradientSize:
        if self._on_cpu:
            return self._size(block_norms(self.gradients))
        return self._size(torch.stack(torch.foreach.norm(self.gradients)))

    def _size(self, norms: Tensor) -> GradientSize:
        clip, scale = self._settings.clip, self.scaler.scale
        if not clip and not self.scaler.enabled:
            return GradientSize(norms)
        norm = norms.norm()
        if clip:
            divisor = ((norm + 1e-6 * scale) / clip).clamp(min=scale)
        else:
            divisor = torch.full_like(norm, scale)
        if not self.scaler.enabled:
            return GradientSize(norms, divisor)
        overflow = (~norm.isfinite()).float()
        self.scaler.count(overflow)
        return GradientSize(norms, divisor, overflow)


def _gradients(loss: Tensor, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, gradients, strict=True))
