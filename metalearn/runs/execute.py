"""Running a stage, or a batch of evaluations, on every rank."""

import logging
import pkgutil
import statistics
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from metalearn.config.settings import Runtime
from metalearn.engine.signals import StopRequest
from metalearn.errors import UserError
from metalearn.evaluation.records import EvaluationFolder, Predictions, json_lines
from metalearn.evaluation.request import TaskRequest
from metalearn.files import remove, write_text
from metalearn.model.pretrained import find_model
from metalearn.out_of_memory import explaining_memory
from metalearn.paths import exists
from metalearn.records import Record
from metalearn.runs.bases import borrow
from metalearn.runs.folders import StageFolder, StageResult, finished_evaluations, model_digest
from metalearn.runs.inputs import ModelInput
from metalearn.runs.locks import holding
from metalearn.training.stage import Stage
from metalearn.user_code import code_digest
lazy from metalearn.engine.checkpoints import Progress
lazy from metalearn.engine.world import World
lazy from metalearn.evaluation.run import evaluate
lazy from metalearn.evaluation.subject import Subject
lazy from metalearn.runs.migration import upgrade_checkpoints
lazy from metalearn.runs.model_card import write_model_card
lazy from metalearn.runs.pseudo_labels import with_teacher_labels
lazy from metalearn.runs.remedies import Room, evaluation_remedies, training_remedies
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
    only_if_outdated: bool = False
    """Whether to leave a finished stage as it is, even if its model has been deleted."""
    models: list[ModelInput] = []
    """The users' folders that it reads, as they were at the launch."""
    code: dict[str, str] = {}
    """The digests of the registered classes that it runs, by import path."""

    @property
    def evaluations(self) -> list[str]:
        return [name for request in self.requests for name in request.evaluations]

    @property
    def saves_adapters(self) -> bool:
        """Whether an evaluation fine-tunes with LoRA, and keeps its models."""
        asked = [one for request in self.requests for one in request.settings.values()]
        return any(one.get("save_model") and "lora" in one.get("training", {}) for one in asked)


def execute(
    work: Work, runtime: Runtime, world: World, stop: StopRequest, watched: Watched = nullcontext
) -> None:
    """Train the stage unless it is done, and run the evaluations that are missing.

    The context manager `watched` is active while this job trains the stage.
    """
    folder = StageFolder(runtime.out, work.model)
    if work.stage:
        with holding(folder.lock, folder.name, world, stop):
            if not world.on_leader(
                lambda: folder.is_current if work.only_if_outdated else folder.has_model
            ):
                with watched():
                    _build(work, work.stage, runtime, world, stop)
                world.barrier()
                return
    if world.on_leader(
        lambda: set(work.evaluations) - finished_evaluations(runtime.out, work.model)
    ):
        model = work.folder or folder.model
        _require_as_launched(work, world)
        digest = world.on_leader(lambda: _checked_digest(model, work.model, runtime))
        if world.leads and work.saves_adapters:
            borrow(model, runtime.out)
        with _memory_of_evaluations(work.model, model, work.requests, runtime, world):
            evaluate(Subject(model, digest, runtime, world, stop), work.requests)


def memory_of_training(
    stage: Stage, runtime: Runtime, world: World
) -> AbstractContextManager[None]:
    """Explains a lack of memory, with the settings under which the stage would fit."""
    return explaining_memory(
        stage.name, lambda on_gpu: training_remedies(stage, runtime, Room.of(world.device), on_gpu)
    )


def _memory_of_evaluations(
    name: str, model: Path, requests: list[TaskRequest], runtime: Runtime, world: World
) -> AbstractContextManager[None]:
    return explaining_memory(
        f"evaluating {name}",
        lambda on_gpu: evaluation_remedies(model, requests, runtime, Room.of(world.device), on_gpu),
    )


def _require_as_launched(work: Work, world: World) -> None:
    """Raise unless the models and the code are those that the results were named after."""

    def check() -> None:
        for model in work.models:
            model.require_unchanged()
        for path, expected in work.code.items():
            if code_digest(pkgutil.resolve_name(path)) != expected:
                raise UserError(
                    f"the code of {path} has changed since it was registered. "
                    "Import it anew, and launch again"
                )

    world.on_leader(check)


def _checked_digest(folder: Path, name: str, runtime: Runtime) -> str:
    """Return the model's digest, or raise if its files have changed since it was named."""
    if (expected := model_digest(runtime.out, name)) is None:
        raise UserError(f"{name} has to be trained again first. Launch again")
    found = find_model(str(folder), runtime.cache).digest
    if not found.startswith(expected):
        raise UserError(f"the files in {folder} have changed, and are no longer those of {name}")
    return found


def _begin(folder: StageFolder, stage: Stage, work: Work, parent_digest: str | None) -> None:
    """Make the folder to train in. Checkpoints that began from other weights are of no use."""
    began_from = folder.partial / "checkpoints" / "parent"
    if exists(began_from) and began_from.read_text() != parent_digest:
        log.info("%s: starting afresh, because %s has other weights now", stage.name, stage.parent)
        remove(folder.partial)
    folder.partial.mkdir(exist_ok=True)
    upgrade_checkpoints(folder, stage, [one.data for one in work.requests])
    if parent_digest:
        write_text(began_from, parent_digest)


def _build(work: Work, stage: Stage, runtime: Runtime, world: World, stop: StopRequest) -> None:
    folder, requests = StageFolder(runtime.out, stage.name), work.requests
    start = StageFolder(runtime.out, stage.parent).model if stage.parent else stage.pretrained

    def check_start() -> str | None:
        _require_as_launched(work, world)
        parent = stage.parent
        return world.on_leader(lambda: parent and _checked_digest(start, parent, runtime))

    parent_digest = check_start()
    world.on_leader(lambda: _begin(folder, stage, work, parent_digest))
    if world.leads and stage.recipe.method_settings().lora:
        borrow(start, runtime.out)
    if stage.teacher:
        teacher = stage.teacher.folder or start
        reads = [_own_request(stage, task) for task in stage.unlabelled_tasks]
        with _memory_of_evaluations("the teacher", teacher, reads, runtime, world):
            stage = with_teacher_labels(stage, start, runtime, world, stop)
    with memory_of_training(stage, runtime, world):
        progress = train(stage, start, folder.partial, runtime, world, stop)
    if check_start() != parent_digest:  # the export has read the starting model again
        raise UserError(f"{stage.parent} was trained again while {stage.name} ran. Launch again")

    model = folder.partial / "model"
    digest = world.on_leader(lambda: find_model(str(model), runtime.cache).digest)
    subject = Subject(model, digest, runtime, world, stop)
    on_dev = {}
    # Task by task, so that a dev set that the stage was chosen on and is scored on is read once.
    for task in sorted({*stage.recipe.chosen_on, *(request.data.name for request in requests)}):
        log.info("%s: scoring %s", stage.name, task)
        if asked := [one for one in requests if one.data.name == task]:
            with _memory_of_evaluations(stage.name, model, asked, runtime, world):
                evaluate(subject, asked, interruptible=False)
        if task in stage.recipe.chosen_on:
            own = _own_request(stage, task)
            with _memory_of_evaluations(stage.name, model, [own], runtime, world):
                on_dev[task] = subject.predictions(own, "dev")
    if world.leads:
        evaluations = [
            EvaluationFolder(runtime.out, digest, name)
            for one in requests
            for name in one.evaluations
        ]
        _write_predictions(folder.partial, on_dev, evaluations)
        result = _result(stage, progress, parent_digest, digest, on_dev)
        result = result.scored_by([one.result() for one in evaluations], stage.recipe.target)
        write_model_card(model, stage, result)
        result.write(folder.partial / "result.json")
        folder.publish()


def _own_request(stage: Stage, task: str) -> TaskRequest:
    recipe = stage.recipe
    return TaskRequest(data=stage.data[task], precision=recipe.precision, lengths=recipe.lengths())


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
    stage: Stage,
    progress: Progress,
    parent_digest: str | None,
    digest: str,
    on_dev: dict[str, Predictions],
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
        parent_digest=parent_digest,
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
