"""The engine for a group of one rank: plain torch, on flat buffers."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.functional import adamw

from metalearn.config.settings import StageSettings
from metalearn.data.corpus import Batch
from metalearn.engine.base import Engine, Piece
from metalearn.engine.loss_scale import LossScaler
from metalearn.engine.mesh import Mesh
from metalearn.engine.optimizer import Flat, Moments, is_stepped, parameter_groups
from metalearn.engine.upcast import Upcast
from metalearn.model.network import Network

# Matrix kernels want each weight to start on a vector boundary. `_norm` uses rows of this size.
_ALIGNMENT = 256
# On a CPU the update is memory-bound, so each chunk is finished while it is in the cache.
# The size is a multiple of the alignment, so that no chunk holds only padding.
_CHUNK = {"cpu": 2**19, "cuda": 2**40}


@dataclass(frozen=True)
class _Chunk:
    """A stretch of one flat tensor, and the parts of parameters that lie in it."""

    flat: int
    in_flat: slice
    parts: list[tuple[str, slice, slice]]
    """Each one's name, its place in the parameter, and its place in the chunk."""
    is_last: bool

    def of(self, flats: Flat) -> Tensor:
        return flats[self.flat][self.in_flat]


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
                end += -(-size // _ALIGNMENT) * _ALIGNMENT
            self.weights.append(torch.zeros(end, device=mesh.world.device))
        self.scatter(self._parameters, self.weights)
        # In fp32, these are the master weights themselves.
        self._working = [flat.to(dtype) for flat in self.weights]
        for name, view in self.views(self._working).items():
            self._parameters[name].data = view
        for name, frozen in self._frozen.items():
            network.hf_model.get_parameter(name).data = frozen.to(dtype)
        network.to(mesh.world.device)
        self._chunks, self._accumulating = list(self._cut_into_chunks()), False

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
        """What has been accumulated since the last step, in fp32 and times the loss scale."""
        return self.zeros()

    @functools.cached_property
    def _gradient_views(self) -> dict[str, Tensor]:
        return self.views(self.gradients)

    def accumulate(self, loss: Tensor, weights: Mapping[str, Tensor] | None = None) -> None:
        """Add the gradient of `loss` for the parameters, or for `weights` that replaced them."""
        self._add_gradients(_gradients(self.scaler.scaled(loss), weights or self._parameters))

    def _add_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        # The first gradient is copied: with mixed precisions, copy_ is one kernel and add_ is not.
        combine = torch.foreach.add_ if self._accumulating else torch.foreach.copy_
        combine([self._gradient_views[name] for name in gradients], list(gradients.values()))
        self._accumulating = True

    def apply_gradients(self, lr: float, heads: Collection[str]) -> None:
        """One clipped AdamW step on what `gradients` holds."""
        self._update(self.gradients, lambda chunk: chunk.of(self.gradients), lr, heads)
        torch.foreach.zero_(self.gradients)
        self._accumulating = False

    def step(self, loss: Tensor, lr: float, head: str) -> None:
        self.step_on(_gradients(self.scaler.scaled(loss), self._parameters), lr, head)

    @property
    def parameters(self) -> Mapping[str, Tensor]:
        """The trained parameters of the network, in the precision that it runs in."""
        return self._parameters

    def step_on(self, gradients: Mapping[str, Tensor], lr: float, head: str) -> None:
        """`step`, given the scaled loss's gradient for each of `parameters`."""
        if self._accumulating or self.scaler.enabled or self.mesh.world.device.type != "cpu":
            self._add_gradients(gradients)
            self.apply_gradients(lr, [head])
            return
        gradients = {name: gradient.reshape(-1) for name, gradient in gradients.items()}
        room = torch.empty(_CHUNK["cpu"])

        def in_fp32(chunk: _Chunk) -> Tensor:
            """Convert one chunk, so that the whole gradient is never held in fp32."""
            gradient = room[: chunk.in_flat.stop - chunk.in_flat.start]
            places = [gradient[in_chunk] for _, _, in_chunk in chunk.parts]
            if sum(map(len, places)) < len(gradient):
                gradient.zero_()  # for the gaps that align the parameters
            torch.foreach.copy_(places, [gradients[name][part] for name, part, _ in chunk.parts])
            return gradient

        self._update(list(gradients.values()), in_fp32, lr, [head])

    def changing(self, *flats: Flat) -> Iterator[list[Tensor]]:
        for chunk in self._chunks:
            yield [chunk.of(flat) for flat in (self.weights, *flats)]
            self._refresh(chunk)

    def refresh(self) -> None:
        for chunk in self._chunks:
            self._refresh(chunk)

    def _refresh(self, chunk: _Chunk) -> None:
        if self._working[chunk.flat] is not self.weights[chunk.flat]:
            chunk.of(self._working).copy_(chunk.of(self.weights))

    def _update(
        self,
        whole: list[Tensor],
        of_chunk: Callable[[_Chunk], Tensor],
        lr: float,
        heads: Collection[str],
    ) -> None:
        """Take an AdamW step. `whole` is the gradient to clip by; `of_chunk` gives it in fp32."""
        moments = self._moments
        divisor, overflow = self._divisor_and_overflow(whole)
        for chunk in self._chunks:
            group = self._groups[chunk.flat]
            if not is_stepped(group, heads):
                continue
            # Each call adds 1 to the count that it is given, so only a flat tensor's last chunk
            # gets the real one.
            count = moments.steps[chunk.flat]
            adamw(
                [chunk.of(self.weights)],
                [of_chunk(chunk)],
                [chunk.of(moments.first)],
                [chunk.of(moments.second)],
                [],
                [count if chunk.is_last else count.clone()],
                fused=True,
                lr=lr * group["lr_factor"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=False,
                maximize=False,
                grad_scale=divisor,
                found_inf=overflow,
            )
            self._refresh(chunk)

    def _divisor_and_overflow(self, gradient: list[Tensor]) -> tuple[Tensor | None, Tensor | None]:
        """What unscales and clips the gradient, and 1 if the update must be skipped.

        Fused AdamW takes both as tensors. That saves a pass over the gradient, and a host read.
        """
        clip, scale = self._settings.clip, self.scaler.scale
        if not clip and not self.scaler.enabled:
            return None, None
        norm = _norm(gradient)
        if clip:
            divisor = ((norm + 1e-6 * scale) / clip).clamp(min=scale)
        else:
            divisor = torch.full_like(norm, scale)
        if not self.scaler.enabled:
            return divisor, None
        overflow = (~norm.isfinite()).float()
        self.scaler.count(overflow)
        return divisor, overflow

    def _cut_into_chunks(self) -> Iterator[_Chunk]:
        size = _CHUNK[self.mesh.world.device.type]
        for index, flat in enumerate(self.weights):
            places = {
                name: piece.in_flat for name, piece in self._pieces.items() if piece.flat == index
            }
            for low in range(0, len(flat), size):
                high, parts = min(low + size, len(flat)), []
                for name, place in places.items():
                    if (start := max(place.start, low)) < (end := min(place.stop, high)):
                        in_parameter = slice(start - place.start, end - place.start)
                        parts.append((name, in_parameter, slice(start - low, end - low)))
                yield _Chunk(index, slice(low, high), parts, is_last=high == len(flat))


def _gradients(loss: Tensor, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, gradients, strict=True))


def _norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].device.type != "cpu":
        return torch.stack(torch.foreach.norm(gradients)).norm()
    # torch takes a vector's norm on one thread, and would copy it to fp32 first. The norms of
    # rows are spread over all threads.
    rows = [
        one.view(-1, _ALIGNMENT) if len(one) % _ALIGNMENT == 0 else one[None].float()
        for one in gradients
    ]
    return torch.cat([torch.linalg.vector_norm(one, dim=1) for one in rows]).float().norm()
