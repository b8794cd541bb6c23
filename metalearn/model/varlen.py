"""Attention on tokens laid end to end, by FlashAttention's kernel for variable lengths. It needs CUDA and bf16."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.model.transfer import to_device

# torch's public varlen_attn calls this too, but has no dropout.
flash_attention = torch.ops.aten._flash_attention_forward


@dataclass(frozen=True)
class VarlenAttention:
    edges: tuple[Tensor, Tensor]
    """Where each sequence's queries and keys begin, and the last end."""
    longest: tuple[int, int]
    heads: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: nn.Dropout) -> Tensor:
        by_head = (tokens.unflatten(1, (self.heads, -1)) for tokens in (query, key, value))
        rate, causal, debug = dropout.p if dropout.training else 0.0, False, False
        return flash_attention(*by_head, *self.edges, *self.longest, rate, causal, debug)[0].flatten(1)


def plan_varlen(lengths: np.ndarray, heads: int, device: torch.device) -> tuple[VarlenAttention, VarlenAttention]:
    """Attention from every token, and from each sequence's first token alone."""
    every, first = (to_device(np.cumsum([0, *sizes], dtype=np.int32), device) for sizes in (lengths, 0 * lengths + 1))
    longest = int(lengths.max())
    return VarlenAttention((every, every), (longest, longest), heads), VarlenAttention(
        (first, every), (1, longest), heads
    )
