from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from metalearn.config.settings import Layout, Lengths
from metalearn.data.examples import Example
from metalearn.data.store import Encoded, TokenStore

if TYPE_CHECKING:
    from torch import Tensor

_CHUNK = 4096


class TaskKind(ABC):
    name: str
    version: int
    """Raised whenever the same file would give other examples, so that no cache outlives the change."""
    labels: tuple[str, ...] = ()
    head: str
    """The network's head that it trains: `classifier` or `span`."""
    metric: str
    """The score that models are chosen by. Higher is better."""

    @abstractmethod
    def read(self, path: Path, layout: Layout, language: str | None, with_gold: bool = True) -> Iterator[Example]:
        """Every row of a file, those to skip included."""

    @abstractmethod
    def max_length(self, lengths: Lengths) -> int: ...

    @abstractmethod
    def _encode(self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths) -> Encoded: ...

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each sequence's loss."""

    def summarise(self, logits: Tensor, targets: Tensor) -> Tensor:
        """What decoding needs of each sequence's logits, as a row of fixed width."""
        return logits

    @abstractmethod
    def decode(self, outputs: np.ndarray, store: TokenStore, abstain: bool | None = None) -> list[dict[str, Any]]:
        """For each example: its `row`, `prediction` and, if it has one, `gold`."""

    @abstractmethod
    def stated_gold(self, example: Example) -> Any:
        """An example's gold answer, as predictions hold it."""

    @abstractmethod
    def judge(self, prediction: Any, gold: Any, language: str | None) -> dict[str, float]:
        """Each metric for one example, from 0 to 1. A prediction of None is missing, and wrong."""

    def encode(self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths) -> Encoded:
        starts = range(0, len(examples), _CHUNK)
        return Encoded.joined(self._encode(examples[start : start + _CHUNK], tokenizer, lengths) for start in starts)

    def scores(self, records: Iterable[dict[str, Any]], language: str | None) -> dict[str, float]:
        """`n`, and each metric in percent."""
        totals: Counter[str] = Counter()
        for record in records:
            totals.update({"n": 1, **self.judge(record["prediction"], record["gold"], language)})
        return {name: total if name == "n" else 100 * total / totals["n"] for name, total in totals.items()}

    def class_sizes(self, classes: np.ndarray) -> dict[str, int]:
        """The number of sequences with each label. A kind with no labels has one class, named after it."""
        names = self.labels or (self.name,)
        return dict(zip(names, np.bincount(classes, minlength=len(names)).tolist(), strict=True))
