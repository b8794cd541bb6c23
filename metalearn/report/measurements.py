"""The figures that a report compares, each with the score of every row behind it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from metalearn.evaluation.clusters import row_clusters
from metalearn.evaluation.records import OWN_HEAD, EvaluationFolder, EvaluationResult, Predictions
from metalearn.files import digest
from metalearn.paths import exists
from metalearn.report.fairness import Training, read_training
from metalearn.report.shots import shots_text
from metalearn.report.statistics import Interval, Sample, score_interval
from metalearn.runs.results import CellResult, ModelResults
from metalearn.tasks import task_kind
from metalearn.tasks.classification import Classification
from metalearn.tasks.prepared import TaskData


@dataclass(frozen=True)
class ScoredRows:
    """The rows of one task that were scored. Only equal ones can be paired."""

    task: str
    language: str | None
    split: str
    answers: str
    """A hash of the rows' numbers and gold answers."""


@dataclass(frozen=True, eq=False)
class Measurement:
    """A cell's score on its target, or its mean over tasks at one number of shots."""

    result: CellResult
    training: Training
    on_target: bool
    evaluations: list[EvaluationResult]
    """Those of its first seed and draw, one for each task."""
    models: list[str]
    """The digests of its seeds' models, without repeats."""
    rows: list[ScoredRows]
    sample: Sample
    hard: dict[str, np.ndarray] = field(default_factory=dict)
    """By bias, which rows of its first task are hard for a model that has only that bias."""

    @property
    def shots(self) -> int:
        return self.evaluations[0].shots

    @property
    def adapt(self) -> str:
        return self.evaluations[0].adapt

    @property
    def draws(self) -> int:
        return self.sample.scores[0].shape[1]

    @property
    def setting(self) -> str:
        """What tells it from its cell's other measurements. Empty for the target's score."""
        if self.on_target:
            return ""
        way = "" if self.adapt == OWN_HEAD else f" by {self.adapt}"
        return f"{self.evaluations[0].metric} at {shots_text(self.shots)}{way}"

    @property
    def mean(self) -> float:
        return 100 * float(self.sample.by_run.mean())

    @functools.cached_property
    def interval(self) -> Interval | None:
        """None if it is not known which rows share a premise or passage."""
        return score_interval(self.sample) if self.sample.clusters else None


def measure(result: CellResult) -> list[Measurement]:
    """Return what has finished of a cell, with the target's score first."""
    if not result.models:
        return []
    target, training = result.cell.facts.target, read_training(result.cell, result.models[0])
    found = []
    if result.test:
        by_seed = [[one] for model in result.models if (one := model.on_task(target))]
        found.append(_measurement(result, training, by_seed, on_target=True))
    if not result.cell.evaluates:
        return found
    for shots, adapt in sorted({(one.shots, one.adapt) for one in result.planned}):
        planned = sum((one.shots, one.adapt) == (shots, adapt) for one in result.planned)
        finished = [
            own for model in result.models if len(own := _at(model, shots, adapt)) == planned
        ]
        for metric in dict.fromkeys(one.metric for own in finished for one in own):
            by_seed = [[one for one in own if one.metric == metric] for own in finished]
            is_the_target_again = not shots and [one.task for one in by_seed[0]] == [target]
            if not (is_the_target_again and result.test):
                found.append(_measurement(result, training, by_seed, on_target=False))
    return found


def _at(model: ModelResults, shots: int, adapt: str) -> list[EvaluationResult]:
    found = (one for one in model.evaluations if (one.shots, one.adapt) == (shots, adapt))
    return sorted(found, key=lambda one: (one.task, one.draw))


def _measurement(
    result: CellResult,
    training: Training,
    by_seed: Sequence[Sequence[EvaluationResult]],
    on_target: bool,
) -> Measurement:
    """`by_seed` has each seed's evaluations, in the order of their tasks and draws."""
    # Seeds that gave the very same model, as a repeated seed does, are one piece of evidence.
    by_model = {own[0].model: own for own in by_seed}
    folder = result.models[0].folder
    evaluations = [one for one in by_seed[0] if one.draw == 0]
    rows, scores, clusters, hard = [], [], [], []
    for first in evaluations:
        split = "test" if "test" in first.scores else "dev"
        records = folder(first).predictions(split)
        answers = digest([[one["row"], one["gold"]] for one in records])
        rows.append(ScoredRows(first.task, first.language, split, answers))
        clusters.append(_clusters(folder(first), split, records))
        hard.append(_hard_rows(records))
        by_run = [
            [
                _row_scores(one, records if one is first else folder(one).predictions(split))
                for one in own
                if one.task == first.task
            ]
            for own in by_model.values()
        ]
        scores.append(np.array(by_run))
    known = [] if None in clusters else list(map(np.array, clusters))
    sample = Sample(scores, known)
    return Measurement(
        result, training, on_target, evaluations, list(by_model), rows, sample, hard[0]
    )


def _hard_rows(records: Predictions) -> dict[str, np.ndarray]:
    return {
        bias: np.array([one.get("hard", {}).get(bias, False) for one in records])
        for bias in records[0].get("hard", {})
    }


def _row_scores(evaluation: EvaluationResult, records: Predictions) -> list[float]:
    kind = task_kind(evaluation.kind, evaluation.labels)

    def score(prediction: Any, gold: Any) -> float:
        return kind.judge(prediction, gold, evaluation.language)[kind.metric]

    if isinstance(kind, Classification):  # whose rows repeat a few pairs of labels
        score = functools.cache(score)
    return [score(one["prediction"], one["gold"]) for one in records]


def _clusters(folder: EvaluationFolder, split: str, records: Predictions) -> list[int] | None:
    """Those that were stored or, for a stage of format 1, those that its data files give."""
    if stored := folder.clusters(split):
        return stored
    if not exists(path := folder.path / "task.json"):
        return None
    return row_clusters(TaskData.model_validate_json(path.read_bytes()), split, records)
