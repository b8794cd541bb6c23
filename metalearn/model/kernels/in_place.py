"""Attention for scoring on a CPU, on tokens where they lie.

Scoring sorts texts by length, so a batch is a few runs of equally long texts. Each run is already
a rectangle, and needs no copy into bins and no mask.
"""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metalearn.model.kernels.attention import PLAIN_SCORES, ScoreRules


@dataclass(frozen=True)
class InPlaceAttention:
    """One call of torch's attention for each run. It takes no position bias."""

    runs: list[tuple[int, int]]
    """Each run's number of sequences, and their length."""
    heads: int
    first_only: bool

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout: nn.Dropout,
        rules: ScoreRules = PLAIN_SCORES,
    ) -> Tensor:
        rate, contexts = dropout.p if dropout.training else 0.0, []
        by_run = self._split(query, self.first_only), self._split(key), self._split(value)
        for query, key, value in zip(*by_run, strict=True):
            mask = _window(query.shape[2], key.shape[2], rules)
            causal = rules.causal and mask is None
            context = F.scaled_dot_product_attention(
                query, key, value, mask, rate, causal, scale=rules.scale
            )
            contexts.append(context.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(contexts) if len(contexts) > 1 else contexts[0]

    def _split(self, tokens: Tensor, first_only: bool = False) -> list[Tensor]:
        """Views of [sequence, head, token, size]."""
        shapes = [(count, 1 if first_only else length) for count, length in self.runs]
        parts = tokens.unflatten(1, (self.heads, -1)).split([a * b for a, b in shapes])
        return [
            part.unflatten(0, shape).transpose(1, 2)
            for part, shape in zip(parts, shapes, strict=True)
        ]


def _window(queries: int, keys: int, rules: ScoreRules) -> Tensor | None:
    """Which keys each query sees, if a sliding window hides any."""
    if rules.reach is None or keys <= rules.reach + 1:
        return None
    seen = torch.ones(queries, keys, dtype=torch.bool)
    return seen.triu(-rules.reach).tril(0 if rules.causal else rules.reach)


def plan_in_place(lengths: np.ndarray, heads: int) -> tuple[InPlaceAttention, InPlaceAttention]:
    """Return two attention functions: one for all queries, one for each sequence's first only."""
    runs = [(len(list(run)), length) for length, run in itertools.groupby(lengths.tolist())]
    return InPlaceAttention(runs, heads, False), InPlaceAttention(runs, heads, True)
