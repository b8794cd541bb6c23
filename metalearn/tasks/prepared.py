"""A task whose splits have been tokenised into the cache."""

import functools
import json
from pathlib import Path
from typing import Any, Self

import numpy as np

from metalearn.config.settings import MaxRows, Task
from metalearn.data.examples import Text
from metalearn.data.holdout import also_in, in_test_sets
from metalearn.data.store import TEXTS_FILE, TokenStore, store_facts
from metalearn.model.description import SeenTask
from metalearn.records import Record
from metalearn.tasks import task_kind
from metalearn.tasks.base import TaskKind

TRAINING_SPLITS = ("train", "unlabelled")
IN_TEST = "whose passage is in a test set"
_IN_DEV_OR_TEST = "that are in a dev or test set"
_NO_ANSWER = "whose answer the model cannot give"


class DataFile(Record):
    """One file that a split was read from."""

    source: str
    """Its path or address, with no credentials."""
    sha256: str
    path: Path


class Split(Record):
    """One split in the token cache."""

    store: Path
    digest: str
    """A hash of the tokens and labels, which does not depend on a file's place or format."""
    files: list[DataFile]


class TaskData(Record):
    """A task's tokenised splits, and which of their rows are used."""

    name: str
    task: Task
    labels: tuple[str, ...] = ()
    """Empty where the task has its kind's own labels, or none."""
    splits: dict[str, Split]
    max_rows: MaxRows = MaxRows()
    held_out: dict[str, list[int]] = {}
    """By split, the rows to leave out because they, or their passage, are in a test set."""
    train_rows: list[int] | None = None
    """If given, the only training rows to use."""
    metric_version: int = 1
    """That of its kind, in its language, when the task was prepared."""

    @property
    def kind(self) -> TaskKind:
        return task_kind(self.task.kind, self.labels)

    @property
    def language(self) -> str | None:
        return self.task.language

    @property
    def training_splits(self) -> list[str]:
        return [split for split in TRAINING_SPLITS if split in self.splits]

    def seen(self, store: Path | None = None, unlabelled: bool = False) -> SeenTask:
        """This task in the history of a model that was trained on `store`."""
        return SeenTask(
            name=self.name,
            kind=self.task.kind,
            language=self.language,
            head=self.kind.own_head,
            store=store,
            unlabelled=unlabelled,
        )

    def identity(self) -> dict[str, Any]:
        """All that decides the examples and their scores, but for `held_out`. It holds no path."""
        identity: dict[str, Any] = {
            "kind": self.task.kind,
            "language": self.language,
            "labels": list(self.labels),
            "splits": {
                name: [split.digest, getattr(self.max_rows, name)]
                for name, split in self.splits.items()
            },
        }
        if self.metric_version > 1 and self.splits.keys() - TRAINING_SPLITS:
            identity["metric_version"] = self.metric_version
        return identity

    def store(self, split: str) -> TokenStore:
        """The rows of a split that are used. A test split keeps even those with no answer."""
        store = open_store(self.splits[split].store)
        kept = ~np.isin(store.rows, self.held_out.get(split, []))
        if split == "train":
            kept &= store.classes >= 0
            if self.train_rows is not None:
                kept &= np.isin(store.rows, self.train_rows)
        return store.where(kept).at_most(getattr(self.max_rows, split))

    def texts(self, split: str, store: TokenStore) -> list[Text]:
        """The texts of `store`, which is part of a split that was prepared `with_texts`."""
        by_row = json.loads((self.splits[split].store / TEXTS_FILE).read_bytes())
        return [tuple(by_row[str(row)]) for row in store.rows.tolist()]

    def left_out(self, split: str) -> dict[str, int]:
        """How many of a split's rows are not used, by reason."""
        folder, held_out = self.splits[split].store, self.held_out.get(split, [])
        reason = _IN_DEV_OR_TEST if split == "unlabelled" else IN_TEST
        counts = store_facts(folder)["skipped"] | {reason: len(held_out)}
        if split == "train":
            store = open_store(folder)
            counts[_NO_ANSWER] = len(np.setdiff1d(store.rows[store.classes < 0], held_out))
        return {reason: count for reason, count in counts.items() if count}

    def only(self, *splits: str) -> Self:
        """This task with only those of `splits` that it has."""
        kept = {name: split for name, split in self.splits.items() if name in splits}
        held_out = {name: rows for name, rows in self.held_out.items() if name in splits}
        return self.model_copy(update={"splits": kept, "held_out": held_out})

    def without_passages_of(self, tests: list[TaskData]) -> Self:
        """This task, with the passages of those tasks' test sets held out of train and dev."""
        test_sets = [
            (open_store(test.splits["test"].store), test.language)
            for test in tests
            if "test" in test.splits
        ]
        held_out = {}
        for split in sorted(self.splits.keys() - {"test"}):
            store = open_store(self.splits[split].store)
            in_test = in_test_sets(store, self.language, test_sets)
            if rows := np.unique(store.rows[in_test]).tolist():
                held_out[split] = rows
        return self.model_copy(update={"held_out": held_out})

    def without_unlabelled_rows_in(self, stores: list[Path]) -> Self:
        """This task, with the rows of those stores held out of its unlabelled ones."""
        if "unlabelled" not in self.splits:
            return self
        store = open_store(self.splits["unlabelled"].store)
        found = store.rows[also_in(store, map(open_store, stores))].tolist()
        rows = sorted({*found, *self.held_out.get("unlabelled", [])})
        held_out = self.held_out | {"unlabelled": rows} if rows else self.held_out
        return self.model_copy(update={"held_out": held_out})


@functools.lru_cache(maxsize=32)  # each open array takes a file descriptor
def open_store(folder: Path) -> TokenStore:
    """A store in the cache is named by its content, so an open one never goes stale."""
    return TokenStore.open(folder)


def vocabulary(stores: list[Path]) -> np.ndarray:
    """Every token that these stores hold, in order."""
    return np.unique(np.concatenate([open_store(store).arrays["vocabulary"] for store in stores]))
