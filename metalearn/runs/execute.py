"""Running a stage, or a batch of evaluations, on every rank."""

import logging
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from metalearn.config.settings import Runtime
from metalearn.engine.signals import StopRequest
from metalearn.errors import Interrupted, UserError
from metalearn.evaluation.records import EvaluationFolder, Predictions, json_lines
from metalearn.evaluation.request import TaskRequest
from metalearn.files import write_text
from metalearn.model.pretrained import find_model
from metalearn.paths import exists
from metalearn.records import Record
from metalearn.runs.folders import StageFolder, StageResult, finished_evaluations, model_digest
from metalearn.runs.locks import Lock
from metalearn.training.stage import Stage
lazy from metalearn.engine.checkpoints import Progress
lazy from metalearn.engine.world import World
lazy from metalearn.evaluation.run import evaluate
lazy from metalearn.evaluation.subject import Subject
lazy from metalearn.runs.migration import upgrade_checkpoints
lazy from metalearn.runs.model_card import write_model_card
lazy from metalearn.training.train import train

log = logging.getLogger(__name__)

Watched = Callable[[], AbstractContextManager[Any]]


class Work(Record):
    """What one job does for one model: train it if there is a `stage`, and evaluate it."""

    model: str
    stage: Stage | None = None
    folder: Path | None = None
    """The folder of an untrained model."""
    requests: list[TaskRequest] = []

    @property
    def evaluations(self) -> list[str]:
        return [name for request in self.requests for name in request.evaluations]


def execute(
    work: Work, runtime: Runtime, world: World, stop: StopRequest, watched: Watched = nullcontext
) -> None:
    """Train the stage unless it is done, and run the evaluations that are missing.

    The context manager `watched` is active while this job trains the stage.
    """
    folder = StageFolder(runtime.out, work.model)
    if work.stage:
        with _sole_runner(folder, world, stop):
            if not world.on_leader(lambda: folder.done and exists(folder.model)):
                with watched():
                    _build(work.stage, work.requests, runtime, world, stop)
                world.barrier()
                return
    if world.on_leader(
        lambda: set(work.evaluations) - finished_evaluations(runtime.out, work.model)
    ):
        model = work.folder or folder.model
        digest = world.on_leader(lambda: _checked_digest(model, work.model, runtime))
        evaluate(Subject(model, digest, runtime, world, stop), work.requests)


def _checked_digest(folder: Path, name: str, runtime: Runtime) -> str:
    """Return the model's digest, or raise if its files have changed since it was named."""
    found, expected = find_model(str(folder), runtime.cache).digest, model_digest(runtime.out, name)
    if not found.startswith(str(expected)):
        raise UserError(f"the files in {folder} have changed, and are no longer those of {name}")
    return found


def _build(
    stage: Stage, requests: list[TaskRequest], runtime: Runtime, world: World, stop: StopRequest
) -> None:
    folder = StageFolder(runtime.out, stage.name)
    world.on_leader(lambda: folder.partial.mkdir(exist_ok=True))
    world.on_leader(lambda: upgrade_checkpoints(folder, stage, [one.data for one in requests]))
    start = StageFolder(runtime.out, stage.parent).model if stage.parent else stage.pretrained
    progress = train(stage, start, folder.partial, runtime, world, stop)

    model = folder.partial / "model"
    digest = world.on_leader(lambda: find_model(str(model), runtime.cache).digest)
    subject = Subject(model, digest, runtime, world, stop)
    on_dev = {}
    # Task by task, so that a dev set that the stage was chosen on and is scored on is read once.
    for task in sorted({*stage.recipe.chosen_on, *(request.data.name for request in requests)}):
        log.info("%s: scoring %s", stage.name, task)
        evaluate(subject, [one for one in requests if one.data.name == task], interruptible=False)
        if task in stage.recipe.chosen_on:
            on_dev[task] = subject.predictions(stage.data[task], "dev", stage.recipe.precision)
    if world.leads:
        evaluations = [
            EvaluationFolder(runtime.out, digest, name)
            for one in requests
            for name in one.evaluations
        ]
        _write_predictions(folder.partial, on_dev, evaluations)
        result = _result(stage, progress, digest, on_dev)
        result = result.scored_by([one.result() for one in evaluations], stage.recipe.target)
        write_model_card(model, stage, result)
        result.write(folder.partial / "result.json")
        folder.publish()


@contextmanager
def _sole_runner(folder: StageFolder, world: World, stop: StopRequest) -> Iterator[None]:
    """Hold the stage's lock, after waiting for any other job that has it."""
    lock, announced = Lock(folder.lock), False
    try:
        while True:
            if world.any(bool(stop)):
                raise Interrupted(f"stopped before {folder.name} began")
            if world.on_leader(lock.try_to_take):
                break
            if not announced:
                log.info("%s: waiting for another job that is running it", folder.name)
                announced = True
            time.sleep(1)
        yield
    finally:
        lock.release()


def _write_predictions(
    folder: Path, on_dev: dict[str, Predictions], evaluations: list[EvaluationFolder]
) -> None:
    found = {f"{task}.dev": records for task, records in on_dev.items()}
    for evaluation in evaluations:
        result = evaluation.result()
        found |= {
            f"{result.task}.{split}": evaluation.predictions(split) for split in result.scores
        }
    for name, records in found.items():
        write_text(folder / "predictions" / f"{name}.jsonl", json_lines(records))


def _result(
    stage: Stage, progress: Progress, digest: str, on_dev: dict[str, Predictions]
) -> StageResult:
    kinds, data = stage.kinds, stage.data
    scores = {
        task: kinds[task].scores(records, data[task].language) for task, records in on_dev.items()
    }
    figures = [scores[task][kinds[task].metric] for task in scores]
    skipped = {
        f"{name}.{split}": task.left_out(split)
        for name, task in data.items()
        for split in task.splits
    }
    return StageResult(
        name=stage.name,
        stage=stage.recipe.label,
        method=stage.recipe.method,
        parent=stage.parent,
        model_digest=digest,
        chosen_on=stage.recipe.chosen_on,
        steps=progress.step,
        best_step=progress.best_step or progress.step,
        training_seconds=round(progress.seconds, 1),
        dev_score=statistics.fmean(figures) if figures else None,
        kind=stage.exported.task.kind,
        metric=stage.exported.kind.metric,
        scores={task: {"dev": figures} for task, figures in scores.items()},
        skipped={split: reasons for split, reasons in skipped.items() if reasons},
    )
