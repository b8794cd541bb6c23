"""Attention over packed tokens with FlashAttention's variable-length kernel (CUDA, 16 bits)."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.model.kernels.attention import PLAIN_SCORES, ScoreRules
from metalearn.model.transfer import to_device

_HEAD_ALIGNMENT = 8
# The kernel needs only a bound on the lengths, and a CUDA graph needs one that seldom changes.
_LENGTH_STEP = 128


@dataclass(frozen=True)
class VarlenAttention:
    """Attention within each sequence of a packed batch, with no padding and no mask."""

    edges: tuple[Tensor, Tensor]
    """Cumulative sequence lengths, from 0: those of the queries, and those of the keys."""
    longest: tuple[int, int]
    heads: int

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout: nn.Dropout,
        rules: ScoreRules = PLAIN_SCORES,
    ) -> Tensor:
        size = query.shape[1] // self.heads
        by_head = [tokens.unflatten(1, (self.heads, size)) for tokens in (query, key, value)]
        if missing := -size % _HEAD_ALIGNMENT:
            by_head = [nn.functional.pad(tokens, (0, missing)) for tokens in by_head]
        rate = dropout.p if dropout.training else 0.0
        scale = rules.scale or size**-0.5
        context = fused_attention(by_head, self.edges, self.longest, rate, scale, rules)
        return (context[..., :size] if missing else context).flatten(1)


def fused_attention(
    by_head: list[Tensor],
    edges: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    dropout: float,
    scale: float,
    rules: ScoreRules,
) -> Tensor:
    """Call the FlashAttention kernel directly, because torch's `varlen_attn` has no dropout.

    Its fp32 counterpart, `_efficient_attention_forward`, is unusable: its dropout mask differs
    between the forward and backward passes.
    """
    kernel = torch.ops.aten._flash_attention_forward
    debug, after = False, 0 if rules.causal else rules.reach
    window = (
        {} if rules.reach is None else {"window_size_left": rules.reach, "window_size_right": after}
    )
    return kernel(*by_head, *edges, *longest, dropout, rules.causal, debug, scale=scale, **window)[
        0
    ]


def plan_varlen(
    lengths: np.ndarray, heads: int, device: torch.device
) -> tuple[VarlenAttention, VarlenAttention]:
    """Return two attention functions: one for all queries, one for each sequence's first only."""
    every, first = (
        to_device(np.cumsum([0, *sizes], dtype=np.int32), device)
        for sizes in (lengths, np.ones_like(lengths))
    )
    longest = -(-int(lengths.max()) // _LENGTH_STEP) * _LENGTH_STEP
    from_all = VarlenAttention((every, every), (longest, longest), heads)
    return from_all, VarlenAttention((first, every), (1, longest), heads)
