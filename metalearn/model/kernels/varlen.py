"""Attention on tokens laid end to end, by FlashAttention's kernel for variable lengths. It needs CUDA and bf16."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.model.transfer import to_device

_HEAD_ALIGNMENT = 8
_LENGTH_STEP = 128  # the kernel needs only a bound on the lengths, and a CUDA graph needs one that seldom changes


@dataclass(frozen=True)
class VarlenAttention:
    edges: tuple[Tensor, Tensor]
    """Where each sequence's queries and keys begin, and the last end."""
    longest: tuple[int, int]
    heads: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: nn.Dropout) -> Tensor:
        size = query.shape[1] // self.heads
        by_head = [tokens.unflatten(1, (self.heads, size)) for tokens in (query, key, value)]
        if missing := -size % _HEAD_ALIGNMENT:
            by_head = [nn.functional.pad(tokens, (0, missing)) for tokens in by_head]
        context = fused_attention(
            by_head, self.edges, self.longest, dropout.p * dropout.training, size**-0.5
        )
        return (context[..., :size] if missing else context).flatten(1)


def fused_attention(
    by_head: list[Tensor],
    edges: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    dropout: float,
    scale: float,
) -> Tensor:
    """torch's public varlen_attn calls this too, but has no dropout.

    Its fp32 counterpart, _efficient_attention_forward, drops other weights in the backward pass than in the forward.
    """
    kernel, causal, debug = torch.ops.aten._flash_attention_forward, False, False
    return kernel(*by_head, *edges, *longest, dropout, causal, debug, scale=scale)[0]


def plan_varlen(
    lengths: np.ndarray, heads: int, device: torch.device
) -> tuple[VarlenAttention, VarlenAttention]:
    """Attention from every token, and from each sequence's first token alone."""
    every, first = (
        to_device(np.cumsum([0, *sizes], dtype=np.int32), device)
        for sizes in (lengths, 0 * lengths + 1)
    )
    longest = -(-int(lengths.max()) // _LENGTH_STEP) * _LENGTH_STEP
    from_all = VarlenAttention((every, every), (longest, longest), heads)
    return from_all, VarlenAttention((first, every), (1, longest), heads)
