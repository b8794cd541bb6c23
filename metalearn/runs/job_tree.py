"""Stages and batches of evaluations as jobs that wait for each other, and which are left to do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from metalearn.paths import exists
from metalearn.records import Record
from metalearn.runs.folders import StageFolder, finished_evaluations


class EvaluationBatch(Record):
    """The evaluations of one model that one job makes."""

    model: str
    evaluations: list[str]


@dataclass(frozen=True)
class JobTree:
    """Each stage and each batch is a job, and waits for the stage whose model it needs."""

    out: Path
    stages: Mapping[str, str | None]
    """Maps each stage to its parent. Parents come before their children."""
    evaluations: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By model, the evaluations that it is to have."""
    batches: Mapping[str, EvaluationBatch] = field(default_factory=dict)
    kept: Collection[str] = ()
    """The stages whose models are wanted for their own sake."""

    @property
    def parents(self) -> dict[str, str | None]:
        """Every job, with the stage that it waits for."""
        behind = {
            name: batch.model if batch.model in self.stages else None
            for name, batch in self.batches.items()
        }
        return {**self.stages, **behind}

    def has_output(self, job: str) -> bool:
        """Whether a stage's model, or all of a batch's evaluations, are on disk."""
        if batch := self.batches.get(job):
            return finished_evaluations(self.out, batch.model).issuperset(batch.evaluations)
        return StageFolder(self.out, job).has_model

    def models_needed(self) -> set[str]:
        """The stages whose model some unfinished stage or evaluation has yet to read."""
        needed = {parent for name in self.to_run() if (parent := self.stages.get(name))}
        return needed | set(filter(self._lacks_evaluations, self.stages))

    def to_run(self) -> list[str]:
        """The jobs with no current result, and the stages whose deleted model is needed."""
        left, needed = set(), set[str | None](self.kept)
        for name, parent in reversed(list(self.stages.items())):
            folder = StageFolder(self.out, name)
            if not folder.is_current or (
                not exists(folder.model) and (name in needed or self._lacks_evaluations(name))
            ):
                left.add(name)
                needed.add(parent)
        left.update(name for name in self.batches if not self.has_output(name))
        return [name for name in self.parents if name in left]

    def to_check(self, to_run: Collection[str]) -> list[str]:
        """The finished stages that follow one in `to_run`. Other weights there outdate them."""
        in_doubt: dict[str, None] = {}
        for name, parent in self.stages.items():
            if name not in to_run and (parent in to_run or parent in in_doubt):
                in_doubt[name] = None
        return list(in_doubt)

    def _lacks_evaluations(self, model: str) -> bool:
        wanted = self.evaluations.get(model)
        return bool(wanted) and not finished_evaluations(self.out, model).issuperset(wanted or ())
