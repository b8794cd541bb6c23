"""Where a stage is kept. It is built in NAME.partial, and renamed to NAME when it is whole."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from metalearn.errors import UserError
from metalearn.evaluation.records import EvaluationResult, Scores, model_evaluations
from metalearn.files import flush, read_versioned, remove, remove_scratch
from metalearn.model.pretrained import find_model
from metalearn.paths import exists, matching
from metalearn.records import StoredRecord
from metalearn.runs.locks import is_held
lazy from metalearn.runs.migration import migrate, upgraded_stage
lazy from metalearn.training.stage import Stage

UNTRAINED = "model-"
"""A model that no stage trains is named by this and its digest."""


class StageResult(StoredRecord):
    """What a stage's result.json holds."""

    FORMAT = 2

    name: str
    stage: str
    """The name of the config section that defines the stage."""
    method: str
    parent: str | None
    parent_digest: str | None = None
    """The digest of the parent's model that it started from."""
    model_digest: str
    chosen_on: list[str]
    steps: int
    best_step: int
    training_seconds: float
    dev_score: float | None
    """The one figure to compare models by: the mean over the dev sets that it was chosen on."""
    # The rest depends on what an experiment scores the stage on. See `scored_by`.
    target: str | None = None
    zero_shot: bool = False
    saw: str = ""
    """What it saw of the target, in words."""
    kind: str
    language: str | None = None
    metric: str
    scores: dict[str, Scores]
    test_rows_in_training: dict[str, int] = {}
    skipped: dict[str, dict[str, int]] = {}

    def dev_scores(self) -> dict[str, float]:
        """The main score on each dev set that it was chosen on."""
        main_scores = {}
        for task in self.chosen_on:
            scores = self.scores[task]["dev"]
            preferred = (self.metric, "accuracy", "f1", *scores)
            metric = next(name for name in preferred if name in scores and name != "n")
            main_scores[task] = scores[metric]
        return main_scores

    def scored_by(self, evaluations: Sequence[EvaluationResult], target: str | None) -> Self:
        """Return a copy with an experiment's target and its scores at 0 shots."""
        scores = {task: {"dev": self.scores[task]["dev"]} for task in self.chosen_on}
        skipped = {
            name: reasons
            for name, reasons in self.skipped.items()
            if name.endswith((".train", ".unlabelled"))
            or name.removesuffix(".dev") in self.chosen_on
        }
        changes: dict[str, Any] = {
            "target": target,
            "zero_shot": False,
            "saw": "",
            "language": None,
        }
        for one in evaluations:
            scores[one.task] = one.scores
            skipped |= {f"{one.task}.{split}": reasons for split, reasons in one.skipped.items()}
            if one.task == target:
                changes |= one.model_dump(include={"zero_shot", "kind", "language", "metric"})
                changes["saw"] = one.saw
        overlap = {
            one.task: one.test_rows_in_training for one in evaluations if one.test_rows_in_training
        }
        changes |= {
            "scores": dict(sorted(scores.items())),
            "skipped": skipped,
            "test_rows_in_training": overlap,
        }
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class StageFolder:
    """The place of one stage in a folder of runs, whether or not it has finished."""

    out: Path
    name: str

    @classmethod
    def find(cls, name: str | Path, out: Path = Path("runs")) -> Self:
        """A finished stage, by its folder or by its name in `out`."""
        for path in (Path(name).resolve(), out.absolute() / name):
            if (folder := cls(path.parent, path.name)).done:
                return folder
        raise UserError(f"{name} is not the folder of a finished stage")

    @property
    def path(self) -> Path:
        return self.out / self.name

    @property
    def partial(self) -> Path:
        return self.out / f"{self.name}.partial"

    @property
    def lock(self) -> Path:
        return self.out / ".locks" / self.name

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def done(self) -> bool:
        return exists(self.path / "result.json")

    @property
    def is_current(self) -> bool:
        """Whether it is done, and no stage before it has been trained again to other weights."""
        return self.done and not self.is_outdated

    @property
    def is_outdated(self) -> bool:
        parent = self._finished_parent() if self.done else None
        return parent is not None and (not self._started_from(parent) or parent.is_outdated)

    @property
    def has_model(self) -> bool:
        """Whether its model is there for other stages and evaluations to use."""
        return exists(self.model) and self.is_current

    @property
    def is_settled(self) -> bool:
        """Whether it is done, and no job is training it again."""
        return self.has_model or (self.is_current and not is_held(self.lock))

    def _finished_parent(self) -> StageFolder | None:
        name = self.result().parent
        return parent if name and (parent := StageFolder(self.out, name)).done else None

    def _started_from(self, parent: StageFolder) -> bool:
        return self.result().parent_digest in (None, parent.result().model_digest)

    def starting_model(self, cache: Path) -> Path | None:
        """The folder of the model that it started from, if that still has the same weights."""
        stage = self.stage()
        if stage.parent:
            parent = self._finished_parent()
            is_there = parent and self._started_from(parent) and exists(parent.model)
            return parent.model if parent and is_there else None
        with suppress(UserError):
            if find_model(str(stage.pretrained), cache, False).digest == stage.identity["start"]:
                return stage.pretrained
        return None

    def result(self) -> StageResult:
        record = read_versioned(self.path / "result.json", StageResult.FORMAT)
        if record["format"] == 1:
            migrate(self.out)
            return StageResult.read(self.path / "result.json")
        return StageResult.model_validate(record)

    def stage(self) -> Stage:
        record = read_versioned(self.path / "stage.json", Stage.FORMAT)
        if record["format"] == 1:
            return upgraded_stage(self.name, record)
        return Stage.model_validate(record)

    def chain(self) -> list[StageFolder]:
        """This finished stage, then its parent, and so on for as long as they are there."""
        parent = self._finished_parent()
        return [self, *parent.chain()] if parent and self._started_from(parent) else [self]

    def predictions(self, task: str, split: str) -> list[dict[str, Any]]:
        return self._json_lines(f"predictions/{task}.{split}.jsonl")

    def metrics(self) -> list[dict[str, Any]]:
        return self._json_lines("metrics.jsonl")

    def _json_lines(self, name: str) -> list[dict[str, Any]]:
        with (self.path / name).open("rb") as file:
            return list(map(json.loads, file))

    def progress(self) -> str:
        """How far an unfinished stage has come, as far as its files show."""
        try:
            steps = json.loads((self.partial / "provenance.json").read_bytes())["steps"]
            return f"step {last_steps(self.partial)[-1]['step']}/{steps}"
        except OSError, ValueError, IndexError:
            return ""

    def publish(self) -> None:
        """Move the finished stage from NAME.partial to NAME.

        If it was trained again to restore a deleted model and got the same weights, only the model
        is moved. Different weights replace the whole stage, because the old scores do not apply.
        The stages that started from the old weights are then outdated.
        """
        remove_scratch(self.partial)
        flush(self.partial)
        made = StageResult.read(self.partial / "result.json")
        if self.is_current and self.result().model_digest == made.model_digest:
            (self.partial / "model").rename(self.model)
        else:
            remove(self.path)
            self.partial.rename(self.path)
        self.tidy()

    def tidy(self) -> None:
        """Delete the checkpoints. Call it only after publishing, so a kill loses no training."""
        for path in [*matching(self.path, "*checkpoints"), self.partial]:
            remove(path)

    def tidy_after_a_kill(self) -> None:
        if self.has_model and os.access(self.out, os.W_OK) and not is_held(self.lock):
            self.tidy()


def last_steps(folder: Path) -> list[dict[str, Any]]:
    """The last few records in the metrics.jsonl of a stage, which may be being written."""
    with (folder / "metrics.jsonl").open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
        lines = file.read().split(b"\n")
    return list(map(json.loads, lines[1 if start else 0 : -1]))


def model_digest(out: Path, model: str) -> str | None:
    """Return the digest of the named model, or None if its stage has no current result."""
    if model.startswith(UNTRAINED):
        return model.removeprefix(UNTRAINED)
    folder = StageFolder(out, model)
    return folder.result().model_digest if folder.is_current else None


def finished_evaluations(out: Path, model: str) -> set[str]:
    """The names of all the evaluations that a model has."""
    digest = model_digest(out, model)
    return {path.name for path in matching(model_evaluations(out, digest))} if digest else set()
