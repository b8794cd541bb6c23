"""Several tasks' examples under one numbering, and batches of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from metalearn.data.store import TokenStore


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end, with no padding."""

    ids: np.ndarray
    types: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray
    tasks: np.ndarray
    """Each example's task, as an index into the corpus's names."""


class Corpus:
    def __init__(self, stores: Mapping[str, TokenStore]) -> None:
        self.names, self._stores = list(stores), list(stores.values())
        self.sizes = {name: len(store) for name, store in stores.items()}
        self.lengths = np.concatenate([store.lengths for store in self._stores])
        self.labels = np.concatenate([store.labels for store in self._stores])
        self._starts = np.concatenate([store.starts for store in self._stores])
        self._tasks = np.repeat(np.arange(len(stores)), list(self.sizes.values()))

    def __len__(self) -> int:
        return len(self.labels)

    def by_class(self, task: str, classes: int) -> list[np.ndarray]:
        """The numbers of a task's examples, for each label."""
        in_task = self._tasks == self.names.index(task)
        return [np.flatnonzero(in_task & (self.labels == label)) for label in range(classes)]

    def batch(self, examples: np.ndarray) -> Batch:
        tasks, lengths = self._tasks[examples], self.lengths[examples]
        spans = [
            (self._stores[task], slice(start, start + length))
            for task, start, length in zip(tasks, self._starts[examples], lengths, strict=True)
        ]
        return Batch(
            ids=np.concatenate([store.ids[span] for store, span in spans], dtype=np.int64),
            types=np.concatenate([store.types[span] for store, span in spans], dtype=np.int64),
            lengths=lengths,
            labels=self.labels[examples],
            tasks=tasks,
        )
