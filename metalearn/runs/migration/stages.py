"""Upgrading a stage's folder from format 1."""

import logging
from pathlib import Path
from typing import Any

from metalearn.config.settings import ModelSettings, Runtime
from metalearn.evaluation.records import EvaluationFolder, EvaluationResult
from metalearn.evaluation.request import SCORED_SPLITS, evaluation_name, own_head
from metalearn.evaluation.run import write_evaluation
from metalearn.files import digest, read_versioned
from metalearn.model.description import Head, ModelDescription, SeenTask
from metalearn.model.pretrained import find_model
from metalearn.paths import exists
from metalearn.runs.facts import trains_on_the_like_of
from metalearn.runs.folders import StageFolder, StageResult
from metalearn.runs.migration.names import EarlierStage, index_folder
from metalearn.tasks.nli import NLI
from metalearn.tasks.prepared import IN_TEST, TaskData
from metalearn.training.recipe import Recipe
from metalearn.training.stage import HelperModel, Stage, stage_identity

log = logging.getLogger(__name__)

Old = dict[str, Any]
"""A record of format 1."""
# A registered kind may not be importable now. Format 1 gave its classifier NLI's labels.
_HEADS = {"qa": Head(type="span"), "drop-span": Head(type="span"), "drop": Head(type="reasoning")}


def head_of_kind(kind: str) -> Head:
    return _HEADS.get(kind, NLI().own_head)


def upgraded_stage(name: str, record: Old) -> Stage:
    """What stage.json would hold today. `held_out` stays empty, since that needs the cache."""
    old = record["stage"]
    recipe = _recipe(old["recipe"])
    data = {}
    for task in recipe.trained_on:
        splits = ("train", "dev") if task in recipe.chosen_on else ("train",)
        data[task] = _task_data(old, recipe, task).only(*splits)
    target = _task_data(old, recipe, recipe.target).only(*SCORED_SPLITS) if recipe.target else None
    helper = None
    if embedder := old["embedder"]:
        helper = HelperModel(
            setting="dreca", folder=embedder["pretrained"], digest=embedder["digest"], data={}
        )
    start = old["parent"] or old["pretrained_digest"]
    history = [
        SeenTask(
            name=task,
            kind=one.tasks[task].kind,
            language=one.tasks[task].language,
            head=head_of_kind(one.tasks[task].kind),
        )
        for one in recipe.chain[:-1]
        for task in one.trained_on
    ]
    return Stage(
        name=name,
        recipe=recipe,
        parent=old["parent"],
        pretrained=old["pretrained"],
        identity=stage_identity(recipe, recipe.settings, start, data, target, helper),
        data=data,
        earlier=ModelDescription(history=history, base_model=Path(recipe.model).name),
        helper=helper,
        target_data=target,
    )


def migrate_stage(path: Path, record: Old) -> None:
    """Upgrade a finished stage. Its stage.json is rewritten last, to mark the upgrade as done.

    An unfinished stage is only added to the index. The job that resumes it upgrades it.
    """
    folder, old = StageFolder(path.parent, path.name.removesuffix(".partial")), record["stage"]
    stage = upgraded_stage(folder.name, record)
    result = None
    if path == folder.path:
        result = read_versioned(path / "result.json", StageResult.FORMAT)
    scored = {
        task: _task_data(old, stage.recipe, task).only(*SCORED_SPLITS)
        for task in stage.recipe.scored_on
    }
    names = {}
    for task, data in scored.items():
        dev_rows = None
        if result and IN_TEST in result["skipped"].get(f"{task}.dev", {}):
            dev_rows = sorted({one["row"] for one in folder.predictions(task, "dev")})
        if data.splits:
            names[task] = evaluation_name(
                own_head(task), data, stage.recipe.precision, {}, dev_rows
            )
    entry = index_folder(folder.out, stage.identity) / f"{folder.name}.json"
    if result or not exists(entry):
        _index_entry(stage, scored, names).write(entry)
    if result is None:
        return
    if result["format"] == 1:
        log.info("Upgrading %s", folder.name)
        result["model_digest"] = _model_digest(folder)
        if stage.parent:
            result["parent_digest"] = _model_digest(StageFolder(folder.out, stage.parent))
        for task, name in names.items():
            if not EvaluationFolder(folder.out, result["model_digest"], name).done:
                _copy_scores(folder, stage, scored[task], name, result, old)
        StageResult.model_validate(result).write(path / "result.json")
    stage.write(path / "stage.json")


def _recipe(old: Old) -> Recipe:
    scored = sorted({*old["score"], *filter(None, [old["target"]])})
    unchanged = ("settings", "tasks", "target", "trained_on", "chosen_on")
    return Recipe(
        **{key: old[key] for key in (*ModelSettings.model_fields, *unchanged) if key in old},
        label=old["role"],
        for_target=old["role"] == "finetune",
        parent=old["parent"] and _recipe(old["parent"]),
        scored_on=scored or old["trained_on"],
    )


def _task_data(old: Old, recipe: Recipe, task: str) -> TaskData:
    return TaskData(
        name=task,
        task=recipe.tasks[task],
        splits=old["data"].get(task, {}),
        max_rows=recipe.max_rows,
    )


def _index_entry(stage: Stage, scored: dict[str, TaskData], names: dict[str, str]) -> EarlierStage:
    recipe = stage.recipe
    with_passages = {name for name, task in recipe.tasks.items() if task.kind.startswith("drop")}
    tests = [
        data.splits["test"].digest
        for task, data in scored.items()
        if task in with_passages and "test" in data.splits
    ]
    return EarlierStage(
        name=stage.name,
        target=recipe.target,
        exported_kind=recipe.tasks[recipe.target or recipe.trained_on[0]].kind,
        passage_tests=tests if with_passages.intersection(recipe.trained_on) else [],
        evaluations={name: own_head(task) for task, name in names.items()},
    )


def _model_digest(folder: StageFolder) -> str:
    """A deleted model cannot be read, so it gets a digest that no other model has."""
    if exists(folder.model):
        return find_model(str(folder.model), Runtime().cache).digest
    return digest(["deleted", folder.name])


def _copy_scores(
    folder: StageFolder, stage: Stage, data: TaskData, name: str, result: Old, old: Old
) -> None:
    task, scores = data.name, result["scores"][data.name]
    predictions = {split: folder.predictions(task, split) for split in scores}
    if data.task.kind == "nli":  # it has macro-F1 now
        scores = {split: NLI().scores(records, None) for split, records in predictions.items()}
    first = next(iter(scores.values()))
    usual_metric = "accuracy" if "accuracy" in first else "f1"
    skipped = {split: result["skipped"].get(f"{task}.{split}") for split in scores}
    evaluation = EvaluationResult(
        **own_head(task).model_dump(),
        name=name,
        model=result["model_digest"],
        kind=data.task.kind,
        language=data.language,
        labels=(),
        metric=result["metric"] if data.task.kind == result["kind"] else usual_metric,
        settings={},
        support=[],
        scores=scores,
        zero_shot=not trains_on_the_like_of(stage.recipe, data.task) and task not in old["seen"],
        test_rows_in_training=old["overlap"].get(task, 0),
        skipped={split: reasons for split, reasons in skipped.items() if reasons},
    )
    write_evaluation(folder.out, evaluation, predictions, data)
