import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from torch import Tensor

from metalearn.config.settings import Lengths, ReadOptions
from metalearn.data.examples import Example
from metalearn.data.holdout import example_key
from metalearn.data.store import Encoded, TokenStore

_CHUNK = 4096


class TaskKind(ABC):
    name: str
    version: int
    """Raised whenever the same file would give other examples, so that no cache outlives the change."""
    labels: tuple[str, ...] = ()
    """The classes that episodes are drawn from, if it has any."""
    classes: tuple[str, ...] = ()
    """All that `gold_class` can give."""
    head: str
    """The network's head that it trains: `classifier`, `span` or `reasoning`."""
    length_setting = "max_length"
    has_passages = False
    """Whether a source can take a range of its file's passages."""
    metric: str
    """The score that models are chosen by. Higher is better."""

    @abstractmethod
    def read(
        self, path: Path, options: ReadOptions, language: str | None, with_gold: bool = True
    ) -> Iterator[Example]:
        """Every row of a file, those to skip included."""

    @abstractmethod
    def _encode(
        self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths, language: str | None
    ) -> Encoded: ...

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Each sequence's loss."""

    def summarise(self, logits: Tensor, targets: Tensor) -> Tensor:
        """What decoding needs of each sequence's logits, as a row of fixed width."""
        return logits

    @abstractmethod
    def decode(
        self, outputs: np.ndarray, store: TokenStore, abstain: bool | None = None
    ) -> list[dict[str, Any]]:
        """For each example: its `row`, `prediction` and, if it has one, `gold`."""

    @abstractmethod
    def stated_gold(self, example: Example) -> Any:
        """An example's gold answer, as predictions hold it."""

    @abstractmethod
    def judge(self, prediction: Any, gold: Any, language: str | None) -> dict[str, float]:
        """Each metric for one example, from 0 to 1. A prediction of None is missing, and wrong."""

    def gold_class(self, example: Example) -> str:
        """What `data check` counts the example as."""
        return str(self.stated_gold(example))

    def show(self, answer: Any) -> str:
        """A prediction or a stated gold answer, for people to read."""
        return "; ".join(map(str, answer)) if isinstance(answer, list) else str(answer)

    def max_length(self, lengths: Lengths) -> int:
        return int(getattr(lengths, self.length_setting))

    def encode(
        self,
        examples: Sequence[Example],
        tokenizer: Any,
        lengths: Lengths,
        language: str | None = None,
    ) -> Encoded:
        chunks = itertools.batched(examples, _CHUNK, strict=False)
        encoded = Encoded.joined(
            self._encode(chunk, tokenizer, lengths, language) for chunk in chunks
        )
        keys = {example.row: example_key(example.first, example.second) for example in examples}
        encoded.arrays["keys"] = np.array([keys[row] for row in encoded.arrays["rows"].tolist()])
        return encoded

    def scores(self, records: Iterable[dict[str, Any]], language: str | None) -> dict[str, Any]:
        """`n`, and each metric in percent."""
        totals: Counter[str] = Counter()
        for record in records:
            totals.update({"n": 1, **self.judge(record["prediction"], record["gold"], language)})
        return self.in_percent(totals)

    @staticmethod
    def in_percent(totals: Counter[str]) -> dict[str, Any]:
        return {
            name: total if name == "n" else 100 * total / totals["n"]
            for name, total in totals.items()
        }

    def class_sizes(self, classes: np.ndarray) -> dict[str, int]:
        """The number of sequences with each label. A kind with no labels has one class, named after it."""
        names = self.labels or (self.name,)
        return dict(zip(names, np.bincount(classes, minlength=len(names)).tolist(), strict=True))
