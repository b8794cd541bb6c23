"""Making a model's evaluations, and publishing each one."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from metalearn.evaluation.adapt import adaptation
from metalearn.evaluation.adapt.base import Outcome
from metalearn.evaluation.clusters import row_clusters
from metalearn.evaluation.records import (
    OWN_HEAD,
    EvaluationFolder,
    EvaluationResult,
    Predictions,
    json_lines,
)
from metalearn.evaluation.request import TaskRequest
from metalearn.evaluation.support import SupportDraws
from metalearn.files import publishing
from metalearn.tasks.prepared import TaskData
lazy from metalearn.evaluation.subject import Subject

log = logging.getLogger(__name__)


def evaluate(subject: Subject, requests: Sequence[TaskRequest], interruptible: bool = True) -> None:
    """Make those of the evaluations that are not on disk yet. Called on every rank."""
    for request in requests:
        if interruptible:
            subject.check_for_stop()
        _evaluate_task(subject, request)
    subject.world.barrier()


def _evaluate_task(subject: Subject, request: TaskRequest) -> None:
    out, world, data = subject.runtime.out, subject.world, request.data
    missing = world.on_leader(
        lambda: [
            name
            for name in request.evaluations
            if not EvaluationFolder(out, subject.digest, name).done
        ]
    )
    if missing:
        log.info("Evaluating on %s: %d evaluation(s)", data.name, len(missing))
    by_adapt: dict[str, list[str]] = {}
    for name in missing:
        by_adapt.setdefault(request.evaluations[name].adapt, []).append(name)
    for name in by_adapt.pop(OWN_HEAD, []):
        predictions = {
            split: subject.predictions(request, split) for split in request.scored_splits
        }
        if world.leads:
            _publish(subject, request, Outcome(name, predictions), support=[])
    for adapt, names in by_adapt.items():
        draws, asked = SupportDraws(data), request.evaluations
        supports = {name: draws.rows(asked[name].shots, asked[name].draw) for name in names}
        for outcome in adaptation(adapt).run(subject, request, supports):
            _publish(subject, request, outcome, supports[outcome.name])


def _publish(subject: Subject, request: TaskRequest, outcome: Outcome, support: list[int]) -> None:
    """Score an outcome's predictions, and write its folder."""
    subject.require_unchanged()
    out = subject.runtime.out
    data, kind, evaluation = request.data, request.data.kind, request.evaluations[outcome.name]
    settings, exposure = request.settings.get(evaluation.adapt, {}), request.exposure
    if settings.get("unlabelled"):
        exposure = exposure.model_copy(update={"unlabelled": True})
    result = EvaluationResult(
        **evaluation.model_dump(),
        name=outcome.name,
        model=subject.digest,
        kind=kind.name,
        language=data.language,
        labels=data.labels,
        metric=kind.metric,
        settings=settings,
        support=support,
        scores={
            split: kind.scores(records, data.language)
            for split, records in outcome.predictions.items()
        },
        zero_shot=exposure.is_nothing and not evaluation.shots,
        exposure=exposure,
        test_rows_in_training=request.test_rows_in_training,
        skipped={
            split: reasons for split in outcome.predictions if (reasons := data.left_out(split))
        },
    )
    clusters = {
        split: row_clusters(data, split, records) for split, records in outcome.predictions.items()
    }
    write_evaluation(out, result, outcome.predictions, data, outcome.save_model, clusters)


def write_evaluation(
    out: Path,
    result: EvaluationResult,
    predictions: dict[str, Predictions],
    data: TaskData,
    save_model: Callable[[Path], None] | None = None,
    clusters: dict[str, list[int] | None] | None = None,
) -> None:
    with publishing(EvaluationFolder(out, result.model, result.name).path) as folder:
        folder.mkdir()
        for split, records in predictions.items():
            if result.shots:  # over hundreds of draws, these would be most of the disk
                records = [
                    {key: one[key] for key in one if key != "probabilities"} for one in records
                ]
            (folder / f"{split}.jsonl").write_text(json_lines(records), encoding="utf-8")
        if clusters:
            (folder / "clusters.json").write_text(json.dumps(clusters), encoding="utf-8")
        if not result.shots:
            (folder / "task.json").write_text(data.model_dump_json(indent=2), encoding="utf-8")
        if save_model:
            save_model(folder / "model")
        (folder / "result.json").write_text(result.stored_text(), encoding="utf-8")
