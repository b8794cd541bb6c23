"""Fetching, tokenising and checking what a stage needs, before any rank starts."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from metalearn.config.settings import ModelSettings, Runtime
from metalearn.errors import NotPrepared, Unavailable, UserError
from metalearn.evaluation.request import SCORED_SPLITS
from metalearn.files import digest
from metalearn.methods import method_class
from metalearn.model.description import ModelDescription
from metalearn.model.labels import with_labels
from metalearn.model.pretrained import Pretrained, base_of, find_model
from metalearn.paths import exists, is_dir
from metalearn.runs import model_checks
from metalearn.runs.checks import check_dev_is_unseen, check_layers, check_sizes
from metalearn.runs.folders import StageFolder
from metalearn.runs.inputs import DataInputs
from metalearn.runs.migration import released_name
from metalearn.runs.teacher_checks import (
    check_teacher,
    check_teaching,
    describe_teacher,
    teacher_name,
)
from metalearn.tasks.prepared import TaskData, open_store
from metalearn.tasks.tokenising import TaskTokeniser
from metalearn.training.few_shot import stage_task
from metalearn.training.recipe import Recipe, check_kinds
from metalearn.training.stage import HelperModel, Stage, TeacherModel, stage_identity, stage_name
from metalearn.user_code import code_digest

log = logging.getLogger(__name__)


class StagePreparer:
    """Prepares each model, task and stage once, however many experiments share it."""

    def __init__(self, runtime: Runtime, look_only: bool = False) -> None:
        """With `look_only`, what would be downloaded or tokenised raises NotPrepared instead."""
        self._runtime, self._look_only = runtime, look_only
        self._tokeniser = TaskTokeniser(runtime, look_only)
        self._stages: dict[str, Stage] = {}
        self._dev_checked: set[str] = set()
        self._unavailable: dict[str, Unavailable] = {}
        self._warn = functools.cache(log.warning)
        self._data_inputs = DataInputs(runtime, look_only)
        self.pretrained = functools.cache(self._find_model)
        self._with_labels = functools.cache(
            lambda name, *labels: with_labels(name, self.pretrained(name), labels)
        )

    def _find_model(self, name: str) -> Pretrained:
        with self._fetching(name):
            try:
                model = find_model(name, self._runtime.cache, download=not self._look_only)
            except UserError as error:
                if isinstance(error, Unavailable) or is_dir(Path(name)):
                    raise
                raise Unavailable(error) from None  # the hub has no such model, or no safe weights
        return replace(model, folder=model.folder.resolve())  # a link may move before a job starts

    @contextmanager
    def _fetching(self, *what: object) -> Iterator[None]:
        """Try a download once, and not again for each of the cells that need it."""
        if (key := repr(what)) in self._unavailable:
            raise self._unavailable[key].with_traceback(None)
        try:
            yield
        except Unavailable as error:
            if not self._look_only:  # what that lacks, another preparer may yet fetch
                self._unavailable[key] = error
            raise

    def _starting_model(self, settings: ModelSettings) -> Pretrained:
        return self._with_labels(settings.model, *settings.labels or ())

    def stage(self, recipe: Recipe) -> Stage:
        if (key := recipe.key) not in self._stages:
            stage = self._prepared(recipe)
            self._check_model(stage)
            self._stages[key] = stage
        return self._stages[key]

    def _check_model(self, stage: Stage) -> None:
        if not StageFolder(self._runtime.out, stage.name).done:
            model = self._starting_model(stage.recipe)
            model_checks.check_labels_to_train(stage, model)
            if not self._look_only:
                model_checks.try_training(stage, model)
            if teacher := self._other_teacher(stage.recipe):
                check_teacher(*teacher, stage, run_it=not self._look_only)

    def _prepared(self, recipe: Recipe) -> Stage:
        model = self._starting_model(recipe)
        parent = self.stage(recipe.parent) if recipe.parent else None
        check_layers(recipe, model)
        whole = {}
        for name in recipe.trained_on:
            splits = recipe.training_splits(name)
            if name in recipe.chosen_on:
                splits.append("dev")
            whole[name] = self._task(recipe, name, splits, model)
        tests = self._tests_with_passages(recipe, model) if _has_passages(whole) else []
        data = {name: task.without_passages_of(tests) for name, task in whole.items()}
        if teacher := self._teacher(recipe, data, model):
            data = {
                name: one.without_unlabelled_rows_in(teacher.held_out) for name, one in data.items()
            }
        check_kinds(recipe, {name: task.kind for name, task in data.items()})
        target, helper = self._target(recipe, model), self._helper(recipe)
        start = parent.name if parent else model.digest
        settings = recipe.method_settings().identity()
        identity = stage_identity(recipe, settings, start, data, target, helper, teacher)
        kinds = [type(task.kind) for task in data.values()]
        identity |= code_identity([method_class(recipe.method), *kinds])
        stage = Stage(
            name=stage_name(identity),
            recipe=recipe.for_storing(self._runtime),
            parent=parent.name if parent else None,
            pretrained=model.folder,
            identity=identity,
            data=data,
            earlier=parent.describe() if parent else describe_start(recipe.model, model),
            helper=helper,
            teacher=teacher,
            target_data=target,
        )
        check_sizes(stage, self._warn)
        check_teaching(stage)
        self._check_dev(stage, recipe)
        earlier_name = released_name(self._runtime.out, stage, tests)
        return stage.model_copy(update={"name": earlier_name}) if earlier_name else stage

    def _check_dev(self, stage: Stage, recipe: Recipe) -> None:
        chain = [*map(self.stage, recipe.chain[:-1]), stage]
        # A grid's many stages share a few sets of files, and these may have a million rows.
        data = [task.identity() for one in chain for task in one.data.values()]
        key = digest([recipe.chosen_on, data])
        if key not in self._dev_checked:
            check_dev_is_unseen(chain, self._warn)
            self._dev_checked.add(key)

    def _task(
        self, recipe: Recipe, name: str, splits: Sequence[str], model: Pretrained
    ) -> TaskData:
        with self._fetching(recipe.tasks[name], splits):
            self._data_inputs.refresh(recipe.tasks[name], splits)
            return stage_task(self._tokeniser, recipe, name, splits, model)

    def _target(self, recipe: Recipe, model: Pretrained) -> TaskData | None:
        if recipe.target is None:
            return None
        try:
            return self._task(recipe, recipe.target, SCORED_SPLITS, model)
        except NotPrepared:  # a dry run can name the stage without it
            return TaskData(name=recipe.target, task=recipe.tasks[recipe.target], splits={})

    def _tests_with_passages(self, recipe: Recipe, model: Pretrained) -> list[TaskData]:
        tests = []
        for name in sorted({*recipe.scored_on, *recipe.evaluated_on}):
            with suppress(NotPrepared):  # a dry run ignores test sets that are not prepared
                tests.append(self._task(recipe, name, ("test",), model))
        return [test for test in tests if test.splits and _has_passages({test.name: test})]

    def _other_teacher(self, recipe: Recipe) -> tuple[str, Pretrained] | None:
        """The teacher's name and model, unless the stage has none or teaches itself."""
        settings = recipe.distillation()
        if settings and (name := teacher_name(settings, self._runtime.out)):
            return name, self._with_labels(name, *settings.teacher_labels or ())
        return None

    def _teacher(
        self, recipe: Recipe, data: dict[str, TaskData], student: Pretrained
    ) -> TeacherModel | None:
        if not recipe.distillation():
            return None
        measured = (self._task(recipe, name, SCORED_SPLITS, student) for name in recipe.held_out_of)
        held_out = [split.store for task in measured for split in task.splits.values()]
        if not (other := self._other_teacher(recipe)):
            return TeacherModel(held_out=held_out)
        return describe_teacher(other[1], describe_start(*other), data, held_out)

    def _helper(self, recipe: Recipe) -> HelperModel | None:
        if (source := recipe.task_source()) is None:
            return None
        model = self.pretrained(helper_name(recipe, source.setting))
        data = {
            name: self._task(recipe, name, ("train",), model) for name in recipe.settings["tasks"]
        }
        return HelperModel(
            setting=source.setting, folder=model.folder, digest=model.digest, data=data
        )


def describe_start(name: str, model: Pretrained) -> ModelDescription:
    """Describe a starting model, with its training data if it is still in its stage's folder."""
    place, (base, revision) = model.folder.resolve(), base_of(name, model)
    description = model.description.model_copy(
        update={"base_model": base, "base_revision": revision}
    )
    folder = StageFolder(place.parent.parent, place.parent.name)
    if place == folder.model and folder.done and exists(folder.path / "stage.json"):
        known = folder.stage().describe()
        return known.model_copy(update={"heads": description.heads})
    return description


def code_identity(classes: Sequence[type]) -> dict[str, list[str]]:
    """What registered classes add to a name. Built-in ones add nothing."""
    digests = list(filter(None, map(code_digest, classes)))
    return {"code": digests} if digests else {}


def helper_name(recipe: Recipe, setting: str) -> str:
    return str(recipe.settings[setting]["model"] or recipe.model)


def _has_passages(tasks: dict[str, TaskData]) -> bool:
    splits = (split for task in tasks.values() for split in task.splits.values())
    return any(open_store(split.store).passages is not None for split in splits)
