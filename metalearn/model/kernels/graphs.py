"""The packed encoder's forward and backward passes as CUDA graphs.

A few-shot batch keeps a GPU busy for far less time than the host needs to launch its thousand
kernels. A graph launches them all at once, but only for one shape, so each batch is padded to one
of a few sizes.
"""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.model.kernels import recorder
from metalearn.model.kernels.packed import PackedInputs, pack_inputs, run_layers, trained_weights
from metalearn.model.kernels.padded import padding_token
from metalearn.model.kernels.varlen import VarlenAttention

_TOKEN_STEP = 64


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


def graph_inputs(encoder: Any, batch: Batch, device: torch.device | None = None) -> PackedInputs:
    """`batch`, filled up and packed."""
    return pack_inputs(encoder, filled_up(batch, padding_token(encoder.config)), True, device)


def tensors_of(packed: PackedInputs) -> list[Tensor]:
    """All that differs between batches which can share a graph."""
    return [*packed.inputs, packed.firsts, *cast(VarlenAttention, packed.from_first).edges]


def shape_of(packed: PackedInputs) -> tuple[Any, ...]:
    """What batches must have in common to share a graph."""
    longest = cast(VarlenAttention, packed.from_all).longest
    return longest, *(len(tensor) for tensor in tensors_of(packed))


@dataclass(frozen=True)
class _Capture:
    """The graphs of one shape, and the tensors that they read and write."""

    forward: Callable[[], None]
    backward: Callable[[], None]
    inputs: list[Tensor]
    states: Tensor
    states_gradient: Tensor


class GraphedEncoder:
    """Runs a packed encoder through CUDA graphs, capturing one pair for each new batch shape."""

    def __init__(self, encoder: Any) -> None:
        self._encoder, self._weights = encoder, list(trained_weights(encoder))
        # Autograd ties each weight to a stream, so graphs are captured on a twin of the encoder
        # whose weights share the same memory.
        twins = {
            id(one): nn.Parameter(one.detach(), one.requires_grad) for one in encoder.parameters()
        }
        self._twin = copy.deepcopy(encoder, twins)
        self._recorder = recorder.Recorder()
        self._captures: dict[tuple[Any, ...], _Capture] = {}
        self.gradients = [torch.empty_like(weight) for weight in self._weights]
        self.awaiting_backward: weakref.WeakSet[Any] = weakref.WeakSet()
        """All graphs share their memory, so only one pass at a time may use it."""

    def __call__(self, batch: Batch, first_only: bool) -> Tensor:
        """Return the last layer's states, from a graph where one is available."""
        packed = graph_inputs(self._encoder, batch)
        shape = first_only, *shape_of(packed)
        if shape not in self._captures and not self.awaiting_backward and self._recorder.has_room():
            self._captures[shape] = self._capture(packed, first_only)
        if shape in self._captures and not self.awaiting_backward:
            torch.foreach.copy_(self._captures[shape].inputs, tensors_of(packed))
            states = _Replay.apply(self, self._captures[shape], *self._weights)
        else:
            states = run_layers(self._encoder, packed, first_only)[-1]
        return states[: len(batch.lengths if first_only else batch.ids)]

    def _capture(self, packed: PackedInputs, first_only: bool) -> _Capture:
        weights = list(trained_weights(self._twin))

        def last_states() -> Tensor:
            return run_layers(self._twin, packed, first_only)[-1]

        self._recorder.warm_up(lambda: torch.autograd.grad(last_states().sum(), weights))
        forward, states = self._recorder.capture(last_states)
        states_gradient = torch.empty_like(states)
        backward, _ = self._recorder.capture(
            lambda: torch.foreach.copy_(
                self.gradients, torch.autograd.grad(states, weights, states_gradient)
            )
        )
        return _Capture(forward, backward, tensors_of(packed), states.detach(), states_gradient)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, encoder: GraphedEncoder, capture: _Capture, *_weights: Tensor) -> Tensor:
        ctx.encoder, ctx.capture = encoder, capture
        encoder.awaiting_backward.add(ctx)
        capture.forward()
        return capture.states.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx not in ctx.encoder.awaiting_backward or torch.is_grad_enabled():
            raise RuntimeError(
                "a CUDA graph gives one first-order backward pass. This method needs kernels=packed"
            )
        ctx.encoder.awaiting_backward.remove(ctx)
        ctx.capture.states_gradient.copy_(gradients[0])
        ctx.capture.backward()
        return None, None, *ctx.encoder.gradients
