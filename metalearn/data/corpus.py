"""Several tasks' sequences under one numbering, and batches of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from metalearn.data.store import TokenStore


@dataclass(frozen=True, eq=False)
class Batch:
    """Sequences of one kind of task, laid end to end with no padding."""

    ids: np.ndarray
    types: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray
    recompute: bool = False
    """Whether the backward pass computes each layer again, in place of keeping its activations."""

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths


class Corpus:
    """The token stores of several tasks, with their examples numbered consecutively."""

    def __init__(self, stores: Mapping[str, TokenStore]) -> None:
        self.names, self._stores = list(stores), list(stores.values())
        self.sizes = {name: len(store) for name, store in stores.items()}
        self.lengths = np.concatenate([store.lengths for store in self._stores])
        self.classes = np.concatenate([store.classes for store in self._stores])
        self.tasks = np.repeat(np.arange(len(stores)), list(self.sizes.values()))
        """Each example's task, as an index into `names`."""
        self._firsts = np.cumsum([0, *self.sizes.values()])

    def __len__(self) -> int:
        return len(self.lengths)

    def by_class(self, task: str, classes: int) -> list[np.ndarray]:
        """Return the indexes of a task's examples for each label, or one array if it has none."""
        in_task = self.tasks == self.names.index(task)
        return [
            np.flatnonzero(in_task & (self.classes == label)) for label in range(max(1, classes))
        ]

    def batch(self, examples: np.ndarray) -> Batch:
        tasks = self.tasks[examples]
        members = [
            (self._stores[task], at)
            for task, at in zip(tasks, examples - self._firsts[tasks], strict=True)
        ]

        def tokens(name: str) -> np.ndarray:
            return np.concatenate([store.tokens(name, at) for store, at in members], dtype=np.int64)

        targets = _stacked([store.target(at) for store, at in members])
        return Batch(tokens("ids"), tokens("types"), self.lengths[examples], targets)


def _stacked(targets: list[np.ndarray]) -> np.ndarray:
    """Stack the targets. Tables are padded with -1, and a label among soft ones is made one-hot."""
    if targets[0].ndim < 2:
        labels = np.arange(max(target.size for target in targets))
        if any(target.ndim for target in targets):
            targets = [target if target.ndim else labels == target for target in targets]
        return np.array(targets)
    stacked = np.full((len(targets), max(map(len, targets)), targets[0].shape[1]), -1)
    for filled, table in zip(stacked, targets, strict=True):
        filled[: len(table)] = table
    return stacked
