"""What the kinds that answer with one span of the passage share."""

import math

import numpy as np
lazy import torch
lazy from torch import Tensor

from metalearn.data.store import TokenStore
from metalearn.tasks.base import TaskKind
from metalearn.tasks.qa.windows import PASSAGE, Tokens, span_text

_LONGEST_ANSWER = 64


class SpanKind(TaskKind):
    """Base class of the task kinds whose head predicts a span's first and last token."""

    head = "span"

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean cross entropy of the start and the end. `logits` is [window, token, 2]."""
        return -logits.log_softmax(1).gather(1, targets[:, None, :2]).mean((1, 2))

    def summarise(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return each window's [first token, last token, score, no-answer score, normaliser].

        A score less the normaliser is a log-probability.
        """
        best = best_span(logits, targets[:, 2], targets[:, 3])
        return torch.stack([*best, logits[:, 0].sum(-1), logits.logsumexp(1).sum(-1)], dim=1)


def span_targets(window: Tokens, answer: tuple[int, int] | None) -> list[int]:
    """Return the answer's first and last token, then the passage's. Token 0 means no answer."""
    return [*(window.holding(answer) or (0, 0)), *window.bounds(PASSAGE)]


def best_span(logits: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first token, last token and score of each window's best span between two tokens."""
    places = torch.arange(logits.shape[1], device=logits.device)
    outside = (places < low[:, None]) | (places > high[:, None])
    starts, ends = logits.masked_fill(outside[..., None], -torch.inf).unbind(-1)
    ends = torch.nn.functional.pad(ends, (0, _LONGEST_ANSWER - 1), value=-torch.inf)
    score, best = (starts[..., None] + ends.unfold(1, _LONGEST_ANSWER, 1)).flatten(1).max(1)
    first = best // _LONGEST_ANSWER
    return first, first + best % _LONGEST_ANSWER, score


def confidence(log_probability: float) -> float:
    """An answer's probability, as predictions hold it."""
    return round(math.exp(log_probability), 4)


def chosen_text(outputs: np.ndarray, store: TokenStore, window: int) -> str:
    passage = store.notes()[store.rows[window]]["passage"]
    characters = store.tokens("characters", window)
    return span_text(passage, characters, *outputs[window, :2].astype(int))
