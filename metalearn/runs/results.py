"""Reading a grid's finished stages and evaluations back from the disk."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metalearn.evaluation.records import Evaluation, EvaluationFolder, EvaluationResult
from metalearn.runs.folders import UNTRAINED, StageFolder, StageResult
from metalearn.runs.manifest import CellRecord, Manifest


@dataclass(frozen=True)
class ModelResults:
    """One seed of a cell: a finished stage or an untrained model, and its finished evaluations."""

    out: Path
    name: str
    stage: StageResult | None
    evaluations: list[EvaluationResult]

    @property
    def stage_folder(self) -> StageFolder:
        return StageFolder(self.out, self.name)

    def folder(self, evaluation: EvaluationResult) -> EvaluationFolder:
        return EvaluationFolder(self.out, evaluation.model, evaluation.name)

    def on_task(self, task: str | None) -> EvaluationResult | None:
        """Its evaluation at 0 shots."""
        return next((one for one in self.evaluations if one.task == task and not one.shots), None)


@dataclass(frozen=True)
class Spread:
    """A mean, with the standard deviation where there are several values."""

    mean: float
    sd: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> Spread | None:
        if not values:
            return None
        return cls(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    def text(self, digits: int = 2) -> str:
        return f"{self.mean:.{digits}f}" + ("" if self.sd is None else f" ± {self.sd:.{digits}f}")


@dataclass(frozen=True)
class CellResult:
    """What has finished of one cell. `dev` and `test` are the target's scores, over seeds."""

    cell: CellRecord
    planned: list[Evaluation]
    models: list[ModelResults]
    dev: Spread | None
    test: Spread | None
    test_rows: int | None
    test_rows_in_training: int
    dev_borrowed_from: str
    """The tasks that `dev` was scored on, where the target has no dev set. Otherwise empty."""
    stale: tuple[str, ...] = ()
    """The files, URLs, models and code that have changed since its scores were made."""

    @property
    def seeds(self) -> int:
        """How many seeds have finished, with all their evaluations."""
        return sum(len(model.evaluations) == len(self.planned) for model in self.models)

    @property
    def is_finished(self) -> bool:
        return self.seeds == len(self.cell.models)

    @property
    def saw(self) -> str:
        """What its figures saw of the target, in words. Empty until it has one."""
        on_target = (model.on_task(self.cell.facts.target) for model in self.models)
        return next((one.saw for one in on_target if one), "")

    @property
    def figures(self) -> dict[str, Any]:
        return {
            "seeds_done": self.seeds,
            "dev": self.dev and self.dev.mean,
            "test": self.test and self.test.mean,
            "test_sd": self.test and self.test.sd,
            "test_n": self.test_rows,
            "test_n_in_training": self.test_rows_in_training,
            "published": self.cell.published,
            "published_in": self.cell.citation,
            "dev_sd": self.dev and self.dev.sd,
            "saw": self.saw,
        }


def stored_results(manifest: Manifest) -> list[CellResult]:
    return [_cell_result(manifest, cell) for cell in manifest.cells]


def cell_results(manifest: Manifest, online: bool = False) -> list[CellResult]:
    """Each cell's results, marked if they are stale. Only `online` are URLs looked at."""

    @functools.cache
    def has_changed(key: str) -> bool:
        one = manifest.inputs[key]
        return (online or one.kind != "url") and one.has_changed()

    results = []
    for result in stored_results(manifest):
        has_scores = any(model.stage or model.evaluations for model in result.models)
        changed = filter(has_changed, result.cell.inputs if has_scores else [])
        stale = sorted({manifest.inputs[key].name for key in changed})
        results.append(replace(result, stale=tuple(stale)))
    return results


def model_results(out: Path, name: str, evaluations: Sequence[str]) -> ModelResults | None:
    """Read a model's finished evaluations. Returns None if its stage has no current result."""
    if name.startswith(UNTRAINED):
        stage, digest = None, name.removeprefix(UNTRAINED)
    elif (folder := StageFolder(out, name)).is_current:
        stage = folder.result()
        digest = stage.model_digest
    else:
        return None
    folders = (EvaluationFolder(out, digest, evaluation) for evaluation in evaluations)
    return ModelResults(out, name, stage, [one.result() for one in folders if one.done])


def _cell_result(manifest: Manifest, cell: CellRecord) -> CellResult:
    found = (model_results(manifest.out, name, cell.evaluations) for name in cell.models)
    models = [model for model in found if model]
    on_target = [one for model in models if (one := model.on_task(cell.facts.target))]
    dev = [one.figure("dev") for one in on_target if "dev" in one.scores]
    tested = [one for one in on_target if "test" in one.scores]
    stages = [model.stage for model in models if model.stage and model.stage.dev_score is not None]
    lenders = ""
    if not dev and stages and (tested or not cell.facts.target):
        dev = [stage.dev_score for stage in stages]
        lenders = ", ".join(stages[0].chosen_on) if cell.facts.target else ""
    return CellResult(
        cell=cell,
        planned=[manifest.evaluations[name] for name in cell.evaluations],
        models=models,
        dev=Spread.of(dev),
        test=Spread.of([one.figure("test") for one in tested]),
        test_rows=tested[0].figure("test", "n") if tested else None,
        test_rows_in_training=max((one.test_rows_in_training for one in tested), default=0),
        dev_borrowed_from=lenders,
    )


def evaluation_rows(results: Sequence[CellResult]) -> list[dict[str, Any]]:
    """A flat row for each split of each finished evaluation of each cell."""
    rows = []
    for result in results:
        for model in result.models:
            for one in model.evaluations:
                about = {"cell": result.cell.name, "model": model.name}
                fields = {"task", "language", "shots", "adapt", "draw", "zero_shot", "metric"}
                about |= one.model_dump(include=fields) | {"saw": one.saw}
                for split, scores in one.scores.items():
                    figures = {name: x for name, x in scores.items() if not isinstance(x, dict)}
                    row = about | {"split": split, "score": one.figure(split), **figures}
                    row["stale"] = bool(result.stale)
                    row["dir"] = str(model.folder(one).path)
                    axes = {
                        f"axis:{axis}" if axis in row else axis: label
                        for axis, label in result.cell.labels.items()
                    }
                    rows.append(axes | row)
    return rows
