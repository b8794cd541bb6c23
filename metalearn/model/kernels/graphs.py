"""The packed encoder's forward and backward passes as CUDA graphs.

A few-shot batch keeps a GPU busy for far less time than the host needs to launch its thousand
kernels. A graph launches them all at once, but only for one shape, so each batch is padded to one
of a few sizes.
"""

import copy
import weakref
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.model.kernels.packed import PackedInputs, pack_inputs, run_layers, trained_weights
from metalearn.model.kernels.padded import padding_token
from metalearn.model.kernels.varlen import VarlenAttention

_TOKEN_STEP = 64
_SHARE_OF_MEMORY = 0.5  # with more than this in use, a new shape runs without a graph


def bucket(count: int) -> int:
    """Round up to one of 1 to 8, 10, 12, 14, 16, 20 and so on, which adds less than a quarter."""
    step = 2 ** max(0, count.bit_length() - 3)
    return -(-count // step) * step


def filled_up(batch: Batch, token: int) -> Batch:
    """Return `batch` with filler sequences that round its token count up to a bucket size.

    No real token attends to them, and they get no gradient.
    """
    fillers = len(batch.lengths) // 4 + 1
    missing = _TOKEN_STEP * bucket(-(-(len(batch.ids) + fillers) // _TOKEN_STEP)) - len(batch.ids)
    return replace(
        batch,
        ids=np.concatenate([batch.ids, np.full(missing, token)]),
        types=np.concatenate([batch.types, np.zeros(missing, batch.types.dtype)]),
        lengths=np.concatenate([batch.lengths, (missing + np.arange(fillers)) // fillers]),
    )


@dataclass(frozen=True)
class _Capture:
    """The graphs of one shape, and the tensors that they read and write."""

    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    states: Tensor
    states_gradient: Tensor


class GraphedEncoder:
    """Runs a packed encoder through CUDA graphs, capturing one pair for each new batch shape."""

    def __init__(self, encoder: Any) -> None:
        self._encoder, self._weights = encoder, _weights_of(encoder)
        # Autograd ties each weight to a stream, so graphs are captured on a twin of the encoder
        # whose weights share the same memory.
        twins = {
            id(one): nn.Parameter(one.detach(), one.requires_grad) for one in encoder.parameters()
        }
        self._twin = copy.deepcopy(encoder, twins)
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._captures: dict[tuple[Any, ...], _Capture] = {}
        self.gradients = [torch.empty_like(weight) for weight in self._weights]
        self.awaiting_backward: weakref.WeakSet[Any] = weakref.WeakSet()
        """All graphs share their memory, so only one pass at a time may use it."""

    def __call__(self, batch: Batch, first_only: bool) -> Tensor:
        """Return the last layer's states, from a graph where one is available."""
        packed = pack_inputs(
            self._encoder, filled_up(batch, padding_token(self._encoder.config)), varlen=True
        )
        shape = (
            first_only,
            len(packed.inputs[0]),
            len(packed.firsts),
            cast(VarlenAttention, packed.from_all).longest,
        )
        if shape not in self._captures and not self.awaiting_backward and _has_room():
            self._captures[shape] = self._capture(packed, first_only)
        if shape in self._captures and not self.awaiting_backward:
            torch.foreach.copy_(self._captures[shape].inputs, _tensors_of(packed))
            states = _Replay.apply(self, self._captures[shape], *self._weights)
        else:
            states = run_layers(self._encoder, packed, first_only)[-1]
        return states[: len(batch.lengths if first_only else batch.ids)]

    def _capture(self, packed: PackedInputs, first_only: bool) -> _Capture:
        weights = _weights_of(self._twin)
        forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Only this thread is restricted, because NCCL's watchdog goes on asking about its events.
        options: dict[str, Any] = {
            "pool": self._pool,
            "stream": self._stream,
            "capture_error_mode": "thread_local",
        }
        # Forked so that a batch's dropout does not depend on which shapes have been captured.
        with torch.random.fork_rng([self._encoder.device]):
            self._stream.wait_stream(torch.cuda.current_stream())
            # A warm-up pass: libraries set themselves up on first use, which cannot be captured.
            with torch.cuda.stream(self._stream):
                torch.autograd.grad(run_layers(self._twin, packed, first_only)[-1].sum(), weights)
            with torch.cuda.graph(forward, **options):
                states = run_layers(self._twin, packed, first_only)[-1]
            states_gradient = torch.empty_like(states)
            with torch.cuda.graph(backward, **options):
                torch.foreach.copy_(
                    self.gradients, torch.autograd.grad(states, weights, states_gradient)
                )
        return _Capture(forward, backward, _tensors_of(packed), states.detach(), states_gradient)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, encoder: GraphedEncoder, capture: _Capture, *_weights: Tensor) -> Tensor:
        ctx.encoder, ctx.capture = encoder, capture
        encoder.awaiting_backward.add(ctx)
        capture.forward.replay()
        return capture.states.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx not in ctx.encoder.awaiting_backward or torch.is_grad_enabled():
            raise RuntimeError(
                "a CUDA graph gives one first-order backward pass. This method needs kernels=packed"
            )
        ctx.encoder.awaiting_backward.remove(ctx)
        ctx.capture.states_gradient.copy_(gradients[0])
        ctx.capture.backward.replay()
        return None, None, *ctx.encoder.gradients


def _weights_of(encoder: Any) -> list[Tensor]:
    return list(trained_weights(encoder))


def _tensors_of(packed: PackedInputs) -> list[Tensor]:
    return [*packed.inputs, packed.firsts, *cast(VarlenAttention, packed.from_first).edges]


def _has_room() -> bool:
    limit = _SHARE_OF_MEMORY * torch.cuda.get_device_properties().total_memory
    return torch.cuda.memory_reserved() < limit
