"""Attention within each sequence of a packed batch.

Every other layer sees the tokens end to end. For attention alone they are moved into bins as wide
as the longest sequence, several short sequences to a bin, under a block-diagonal mask.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metalearn.model.transfer import to_device

_ALIGNMENT = 8


@dataclass(frozen=True)
class ScoreRules:
    """How a layer's attention scores differ from BERT's."""

    scale: float | None = None
    """The factor of the product of query and key, if it is not one over the root of their size."""
    causal: bool = False
    reach: int | None = None
    """With a sliding window, the distance of the farthest key that a query sees."""
    bias: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    """Gives a term to add, from the binned queries and keys and `PackedAttention.distances`."""


PLAIN_SCORES = ScoreRules()


class Attention(Protocol):
    """Takes each token's query, key and value, and returns its context vector."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, dropout: nn.Dropout, rules: ScoreRules, /
    ) -> Tensor: ...


class _Move(torch.autograd.Function):
    """Rearranges rows with `there`, and their gradients with its inverse, `back`.

    Autograd's own backward pass would scatter-add, which is far slower.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, there: Callable[[Tensor], Tensor], back: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.reverse = back, there
        return there(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _Move.apply(gradients[0], *ctx.reverse), None, None


class _Slots:
    """Converts between packed tokens [token, head x size] and bins [bin, head, slot, size]."""

    def __init__(
        self,
        sequences: np.ndarray,
        bins: np.ndarray,
        slots: np.ndarray,
        heads: int,
        device: torch.device,
    ):
        count = int(bins.max()) + 1
        width = -(-(int(slots.max()) + 1) // _ALIGNMENT) * _ALIGNMENT
        self.shape = count, heads, width
        places = ((bins[:, None] * heads + np.arange(heads)) * width + slots[:, None]).ravel()
        sources = np.full(count * heads * width, -1)
        sources[places] = np.arange(len(places))
        occupants = np.full((count, width), -1)
        occupants[bins, slots] = sequences
        self.occupants = to_device(occupants, device)
        self._places = to_device(places, device)
        self._sources = to_device(sources.clip(min=0), device)
        self._holes = to_device(np.flatnonzero(sources < 0), device)

    def spread(self, tokens: Tensor) -> Tensor:
        size = tokens.shape[-1] // self.shape[1]
        rows = _Move.apply(tokens.reshape(-1, size), self._to_bins, self._to_tokens)
        return rows.view(*self.shape, size)

    def collect(self, binned: Tensor) -> Tensor:
        size = binned.shape[-1]
        rows = _Move.apply(binned.reshape(-1, size), self._to_tokens, self._to_bins)
        return rows.view(-1, self.shape[1] * size)

    def _to_bins(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._sources).index_fill_(0, self._holes, 0)

    def _to_tokens(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self._places)


class PackedAttention:
    """Attention from `queries` to `keys`, each staying within its own sequence."""

    def __init__(self, queries: _Slots, keys: _Slots, query_places: np.ndarray) -> None:
        """`query_places` is [bin or 1, query]: the slot that each query's token has as a key."""
        self._queries, self._keys, self._query_places = queries, keys, query_places
        self._masks: dict[tuple[Any, ...], Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout: nn.Dropout,
        rules: ScoreRules = PLAIN_SCORES,
    ) -> Tensor:
        query = self._queries.spread(query)
        key = self._keys.spread(key)
        value = self._keys.spread(value)
        mask, scale = self._mask(rules, query.dtype), rules.scale or query.shape[-1] ** -0.5
        if rules.bias:
            mask = mask + rules.bias(query, key, self.distances)
        rate = dropout.p if dropout.training else 0.0
        # torch has no fused CPU kernel with dropout, or with a gradient for the mask.
        if (rate or mask.requires_grad) and query.device.type == "cpu":
            mixed = dropout(torch.add(mask, query @ key.mT, alpha=scale).softmax(-1)) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value, mask, rate, scale=scale)
        return self._queries.collect(mixed)

    @functools.cached_property
    def distances(self) -> Tensor:
        """How far each query comes after each key, as [bin or 1, 1, query, key]."""
        device = self._keys.occupants.device
        keys = torch.arange(self._keys.shape[2], device=device)
        return to_device(self._query_places, device)[:, None, :, None] - keys

    def _mask(self, rules: ScoreRules, dtype: torch.dtype) -> Tensor:
        kind = rules.causal, rules.reach, dtype
        if kind not in self._masks:
            hidden = (
                self._queries.occupants[:, None, :, None] != self._keys.occupants[:, None, None]
            )
            if rules.causal:
                hidden |= self.distances < 0
            if rules.reach is not None:
                hidden |= self.distances.abs() > rules.reach
            self._masks[kind] = hidden.to(dtype) * (torch.finfo(dtype).min / 2)
        return self._masks[kind]


def plan_attention(
    lengths: np.ndarray, heads: int, device: torch.device
) -> tuple[PackedAttention, PackedAttention]:
    """Return two attention functions: one for all queries, one for each sequence's first only."""
    bins, offsets, turns = first_fit(lengths, -(-lengths.max() // _ALIGNMENT) * _ALIGNMENT)
    sequences = np.arange(len(lengths))
    owners = np.repeat(sequences, lengths)
    every = _Slots(
        owners, bins[owners], offsets[owners] + positions_in_sequence(lengths), heads, device
    )
    first = _Slots(sequences, bins, turns, heads, device)
    first_places = np.zeros(first.occupants.shape, int)
    first_places[bins, turns] = offsets
    from_all = PackedAttention(every, every, np.arange(every.shape[2])[None])
    return from_all, PackedAttention(first, every, first_places)


def positions_in_sequence(lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)


def first_fit(lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pack sequences into bins of `width` tokens by first-fit decreasing.

    Returns each sequence's bin, its offset in the bin, and how many sequences precede it there.
    """
    bins, offsets, turns, filled, counts = np.zeros((5, len(lengths)), int)
    for sequence in np.argsort(-lengths, kind="stable"):
        chosen = np.argmax(filled + lengths[sequence] <= width)
        bins[sequence], offsets[sequence], turns[sequence] = chosen, filled[chosen], counts[chosen]
        filled[chosen] += lengths[sequence]
        counts[chosen] += 1
    return bins, offsets, turns
