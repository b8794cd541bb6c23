"""What a model has already seen of the tasks that it is scored on."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

from metalearn.data.holdout import rows_also_in
from metalearn.data.languages import base_language
from metalearn.data.store import TokenStore
from metalearn.model.description import SeenTask
from metalearn.paths import exists
from metalearn.tasks.prepared import TaskData, open_store

log = logging.getLogger(__name__)

# Machine translation leaves a few rows as they were, so languages share some by accident.
_SHARED_BY_ACCIDENT = 0.01


class Leaks:
    """Finds rows that a scored task shares with training data, and warns of each once."""

    def __init__(self) -> None:
        self._warn, self._shared = functools.cache(log.warning), functools.cache(_shared_rows)

    def test_rows_in_training(self, task: TaskData, trained: Sequence[TokenStore]) -> int:
        count = rows_also_in(task.store("test"), trained) if "test" in task.splits else 0
        if count:
            self._warn(f"{count:,} of {task.name}'s test rows are also in the training data")
        return count

    def is_zero_shot(self, task: TaskData, history: Sequence[SeenTask]) -> bool:
        """Whether the model was trained neither on a like task in this language nor on its rows."""
        if any(_alike(seen, task) for seen in history):
            return False
        zero_shot = True
        for split in task.splits.values():
            for seen in (seen for seen in history if seen.store):
                count, smaller = self._shared(split.store, seen.store)
                if count > _SHARED_BY_ACCIDENT * smaller:
                    zero_shot = False
                if count:
                    verdict = "" if zero_shot else ", so its scores are not reported as zero-shot"
                    self._warn(f"{seen.name} holds {count:,} rows of {task.name}{verdict}")
        return zero_shot


def _alike(seen: SeenTask, task: TaskData) -> bool:
    """Two tasks of the kind `classification` are alike only if they have the same labels."""
    if seen.language is None or base_language(seen.language) != base_language(task.language):
        return False
    same_labels = bool(seen.head.labels) and seen.head.name == task.kind.head_name
    return same_labels or (seen.kind == task.task.kind and seen.kind != "classification")


def _shared_rows(first: Path, second: Path) -> tuple[int, int]:
    """How many rows two stores share, and the size of the smaller."""
    if not exists(second):  # a starting model's training data may have left the cache
        return 0, 0
    smaller, larger = sorted(map(open_store, (first, second)), key=len)
    return rows_also_in(smaller, [larger]), len(smaller)
