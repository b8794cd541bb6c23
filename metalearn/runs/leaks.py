"""Rows of the tasks that a stage is scored on, found among those that it or its parent trains on."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from metalearn.data.holdout import rows_also_in
from metalearn.data.store import TokenStore
from metalearn.training.stage import Split, Stage

log = logging.getLogger(__name__)

# Machine translation leaves a few rows as they were, so languages share some by accident.
_SHARED_BY_ACCIDENT = 0.01


class Leaks:
    """Warns of each once, however many stages have it."""

    def __init__(self) -> None:
        self._warn, self._shared = functools.cache(log.warning), functools.cache(_shared_rows)

    def test_rows_in_training(self, stage: Stage, parent: Stage | None) -> dict[str, int]:
        trained = [one.store(task, "train") for one in (parent, stage) if one for task in one.recipe.trained_on]
        tests = (task for task, split in stage.recipe.scored if split == "test")
        overlap = {task: count for task in tests if (count := rows_also_in(stage.store(task, "test"), trained))}
        for task, count in overlap.items():
            self._warn(f"{count:,} of {task}'s test rows are also in the training data")
        return overlap

    def targets_in_training(
        self, stage: Stage, parent: Stage | None, on_disk: Callable[[str, str], Split | None]
    ) -> list[str]:
        """The tasks that the settings make zero-shot and the data does not."""
        recipe, seen = stage.recipe, set()
        trained = {task: one.data[task]["train"] for one in (parent, stage) if one for task in one.recipe.trained_on}
        for target in (task for task in recipe.tasks if recipe.for_target(task).zero_shot):
            for own in filter(None, [on_disk(target, "train"), *stage.data.get(target, {}).values()]):
                for task, split in trained.items():
                    count, smaller = self._shared(own.store, split.store)
                    if count > _SHARED_BY_ACCIDENT * smaller:
                        seen.add(target)
                    if count:
                        verdict = ", so its scores are not reported as zero-shot" * (target in seen)
                        self._warn(f"{task} holds {count:,} rows of {target}{verdict}")
        return sorted(seen)


def _shared_rows(first: Path, second: Path) -> tuple[int, int]:
    """How many rows two stores share, and the size of the smaller."""
    smaller, larger = sorted(map(TokenStore.open, (first, second)), key=len)
    return rows_also_in(smaller, [larger]), len(smaller)
