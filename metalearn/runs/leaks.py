"""What a model has already seen of the tasks that it is scored on."""

import functools
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from metalearn.data.holdout import rows_also_in
from metalearn.data.languages import base_language
from metalearn.data.store import TokenStore
from metalearn.evaluation.records import Exposure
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

    def exposure(self, task: TaskData, history: Sequence[SeenTask]) -> Exposure:
        """What a model saw of the task: of like tasks in its language, and of any with its rows."""
        seen = [one for one in history if _alike(one, task) or self._has_rows_of(one, task)]
        unlabelled, by_task = any(one.unlabelled for one in seen), Counter[str]()
        for one in (one for one in seen if not one.unlabelled):
            if (rows := _rows_seen(one)) is None:
                return Exposure(labelled_rows=None, unlabelled=unlabelled)
            by_task[one.name] = max(by_task[one.name], rows)  # the larger draw holds the smaller
        return Exposure(labelled_rows=by_task.total(), unlabelled=unlabelled)

    def _has_rows_of(self, seen: SeenTask, task: TaskData) -> bool:
        found = False
        for split in task.splits.values() if seen.store else ():
            count, smaller = self._shared(split.store, seen.store)
            found |= count > _SHARED_BY_ACCIDENT * smaller
            if count and seen.name != task.name:
                verdict = ", so its scores are not reported as zero-shot" if found else ""
                self._warn(f"{seen.name} holds {count:,} rows of {task.name}{verdict}")
        return found


def _rows_seen(seen: SeenTask) -> int | None:
    """How many of a task's labelled rows were trained on. None for all of them."""
    if seen.most_rows and seen.store and exists(seen.store):
        in_all = len(np.unique(open_store(seen.store).rows))
        return seen.most_rows if seen.most_rows < in_all else None
    return seen.most_rows


def _alike(seen: SeenTask, task: TaskData) -> bool:
    """Two tasks of the kind `classification` are alike only if they have the same labels."""
    if seen.language is None or task.language is None:  # then only its name can tell
        return (seen.name, seen.head.name) == (task.name, task.kind.head_name)
    if base_language(seen.language) != base_language(task.language):
        return False
    same_labels = bool(seen.head.labels) and seen.head.name == task.kind.head_name
    return same_labels or (seen.kind == task.task.kind and seen.kind != "classification")


def _shared_rows(first: Path, second: Path) -> tuple[int, int]:
    """How many rows two stores share, and the size of the smaller."""
    if not exists(second):  # a starting model's training data may have left the cache
        return 0, 0
    smaller, larger = sorted(map(open_store, (first, second)), key=len)
    return rows_also_in(smaller, [larger]), len(smaller)
