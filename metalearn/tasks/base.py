"""What every kind of task provides."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy from torch import Tensor

from metalearn.config.settings import Lengths, ReadOptions
from metalearn.data.examples import Example
from metalearn.data.holdout import example_key
from metalearn.data.store import Encoded, TokenStore
from metalearn.errors import UserError
from metalearn.model.description import Head

_CHUNK = 4096
Files = Sequence[tuple[Path, ReadOptions]]


class TaskKind(ABC):
    """A kind of task: its reader, features, head, loss, decoding and metrics.

    An instance stands for one label set. A subclass must be constructible with no arguments.
    """

    name: str
    version: int
    """Raise it whenever the same file would give other examples, so that caches are not reused."""
    labels: tuple[str, ...] = ()
    """The classes that episodes are drawn from, if it has any."""
    classes: tuple[str, ...] = ()
    """All that `gold_class` can give, for a kind with no labels."""
    head: str
    """The type of head that it trains: `classifier`, `span` or `reasoning`."""
    length_setting = "max_length"
    has_passages = False
    """Whether a source can take a range of its file's passages."""
    needs_pairs = False
    """Whether it classifies pairs only, so that single texts have to be paired first."""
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
    ) -> Encoded:
        """The tokens and targets of some thousands of examples."""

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

    def as_gold(self, record: dict[str, Any]) -> Any:
        """A teacher's prediction as an example's `gold`. Without this, `distill` refuses the kind.

        `record` is from `decode`, and must have a `confidence` or `probabilities`.
        """
        raise NotImplementedError

    @property
    def takes_soft_labels(self) -> bool:
        """Whether `losses` also takes each label's probability as a target."""
        return False

    def metric_version(self, language: str | None) -> int:
        """Raise it whenever the same predictions would get other scores in this language."""
        return 1

    def read_unlabelled(
        self, path: Path, options: ReadOptions, language: str | None
    ) -> Iterator[Example]:
        """Every row of a file in a task's `unlabelled` split."""
        return self.read(path, options, language, with_gold=False)

    def for_training(self, example: Example) -> Example:
        """An example as a training split holds it: without what serves only to score it."""
        return example

    def find_labels(self, files: Files, language: str | None) -> tuple[str, ...]:
        """The labels of a task with these files, or () if they are the kind's own."""
        return ()

    def with_labels(self, labels: Sequence[str]) -> Self:
        """This kind for a task with the labels that `find_labels` gave."""
        if not labels:
            return self
        kind = type(self)()
        kind.labels = tuple(labels)
        return kind

    @functools.cached_property
    def own_head(self) -> Head:
        return Head(type=self.head, labels=self.labels if self.head == "classifier" else ())

    @functools.cached_property
    def head_name(self) -> str:
        return self.own_head.name

    def choose_head(self, heads: Sequence[Head]) -> Head | None:
        """The one of a model's heads that can answer this task, if any."""
        return next((head for head in heads if head.name == self.head_name), None)

    @property
    def has_telling_names(self) -> bool:
        """Whether a text's label can be guessed from the labels' names alone."""
        return False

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
        """The number of sequences with each label. A kind with no labels has a single class."""
        names = self.labels or (self.name,)
        return dict(zip(names, np.bincount(classes, minlength=len(names)).tolist(), strict=True))

    def outputs_of_head(self, logits: np.ndarray, head: Head) -> np.ndarray:
        """The logits of a label head from `choose_head`, as one column for each of our labels."""
        theirs = [label.casefold() for label in head.labels]
        return logits[:, [theirs.index(label.casefold()) for label in self.labels]]


def require_labels(kinds: Mapping[str, TaskKind], needed_by: str) -> None:
    """Raise a UserError unless every task has labels."""
    for task, kind in kinds.items():
        if not kind.labels:
            raise UserError(
                f"{needed_by} needs classes, and {task} is a {kind.name} task, which has none"
            )
