"""The evaluations that are asked of one task, and their names."""

import itertools
from collections.abc import Collection, Iterable
from typing import Any, Self

from metalearn.config.settings import Evaluate, Lengths
from metalearn.evaluation.adapt import adaptation
from metalearn.evaluation.records import OWN_HEAD, Evaluation, Exposure
from metalearn.files import digest
from metalearn.records import Record
from metalearn.tasks.base import TaskKind
from metalearn.tasks.prepared import TaskData

# Raise this when a change in the code gives other scores for the same model and data.
_RESULTS_VERSION = 1
SCORED_SPLITS = ("dev", "test")


class TaskRequest(Record):
    """All that a job needs to make some evaluations of one model on one task."""

    data: TaskData
    precision: str
    lengths: Lengths
    evaluations: dict[str, Evaluation] = {}
    """By name."""
    settings: dict[str, dict[str, Any]] = {}
    """Those of each way to adapt."""
    exposure: Exposure = Exposure(labelled_rows=None)
    """What the model has seen of this task, or of its kind in its language."""
    test_rows_in_training: int = 0

    @property
    def scored_splits(self) -> list[str]:
        return [split for split in SCORED_SPLITS if split in self.data.splits]

    def only(self, names: Collection[str]) -> Self:
        kept = {name: one for name, one in self.evaluations.items() if name in names}
        return self.model_copy(update={"evaluations": kept})


def narrowed(requests: Iterable[TaskRequest], names: Collection[str]) -> list[TaskRequest]:
    """Cut the requests down to the named evaluations, without repeats and sorted by task."""
    left, kept = set(names), []
    for request in sorted(requests, key=lambda request: request.data.name):
        if (part := request.only(left)).evaluations:
            kept.append(part)
            left -= part.evaluations.keys()
    return kept


def asked_evaluations(task: str, kind: TaskKind, asked: Evaluate) -> list[Evaluation]:
    """Shots x ways to adapt x draws. At 0 shots there is nothing to draw or adapt."""
    auto = "ridge" if kind.head == "classifier" else "finetune"
    ways = dict.fromkeys(auto if name == "auto" else name for name in asked.adapt)
    evaluations = [own_head(task)] if 0 in asked.shots else []
    for shots, adapt, draw in itertools.product(asked.shots, ways, range(asked.draws)):
        if shots:
            adaptation(adapt).check_kind(task, kind)
            evaluations.append(Evaluation(task=task, shots=shots, draw=draw, adapt=adapt))
    return evaluations


def own_head(task: str) -> Evaluation:
    return Evaluation(task=task, shots=0, draw=0, adapt=OWN_HEAD)


def evaluation_name(
    evaluation: Evaluation,
    data: TaskData,
    precision: str,
    settings: dict[str, Any],
    dev_rows: list[int] | None,
) -> str:
    """Name an evaluation by a hash of all that decides its result, except the model.

    The model's digest names the parent folder. `dev_rows` are the dev rows that are scored, if
    some are held out.
    """
    used = data if evaluation.shots else data.only(*SCORED_SPLITS)
    identity = [
        _RESULTS_VERSION,
        evaluation.model_dump(),
        used.identity(),
        precision,
        settings,
        dev_rows,
    ]
    parts = [evaluation.task, f"{evaluation.shots}shot"]
    if evaluation.shots:
        parts += [evaluation.adapt, f"draw{evaluation.draw}"]
    return "-".join([*parts, digest(identity)[:10]])
