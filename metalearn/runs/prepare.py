"""Fetching, tokenising and checking what an evaluation needs, before any rank starts."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from metalearn.config.settings import Evaluate, ModelSettings, Runtime, Task
from metalearn.data.sources import fetch
from metalearn.data.store import TokenStore
from metalearn.errors import UserError
from metalearn.evaluation.adapt import adaptation
from metalearn.evaluation.records import Evaluation
from metalearn.evaluation.request import SCORED_SPLITS, TaskRequest, evaluation_name
from metalearn.evaluation.support import SupportDraws
from metalearn.methods import method_class
from metalearn.model.description import ModelDescription, SeenTask
from metalearn.model.pretrained import Pretrained
from metalearn.paths import exists
from metalearn.runs import model_checks
from metalearn.runs.folders import UNTRAINED, StageFolder, finished_evaluations
from metalearn.runs.inputs import Input, ModelInput, code_inputs
from metalearn.runs.leaks import Leaks
from metalearn.runs.prepare_stage import StagePreparer, code_identity, describe_start, helper_name
from metalearn.runs.teacher_checks import teacher_name
from metalearn.tasks.prepared import TaskData, open_store
from metalearn.training.recipe import Recipe
from metalearn.training.stage import Stage


@dataclass(frozen=True)
class PreparedModel:
    """A model that will be evaluated: that of a chain's last stage, or else the starting one."""

    settings: ModelSettings
    pretrained: Pretrained
    description: ModelDescription
    stage: Stage | None
    training_rows: list[TokenStore]
    folders: list[ModelInput]
    """The users' model folders that its job reads."""
    inputs: list[Input]
    """All that it is made from, in any stage of its chain."""


class Preparer(StagePreparer):
    """Prepares models and their evaluations, besides the stages that make them."""

    def __init__(self, runtime: Runtime, look_only: bool = False) -> None:
        super().__init__(runtime, look_only)
        self._leaks = Leaks()
        self._first_with_head: dict[str, str] = {}

    def model(self, settings: ModelSettings) -> PreparedModel:
        """The model that a recipe trains or, given plain settings, their `model` as it is."""
        pretrained = self._starting_model(settings)
        start = describe_start(settings.model, pretrained)
        rows = _rows_of(start.learned_from)
        inputs: list[Input] = [ModelInput.of(settings.model, self.pretrained(settings.model))]
        folders = [ModelInput.of(str(pretrained.folder), pretrained)]
        if not isinstance(settings, Recipe):
            return PreparedModel(settings, pretrained, start, None, rows, folders, inputs)
        stages = list(map(self.stage, settings.chain))
        for recipe, stage in zip(settings.chain, stages, strict=True):
            rows += self._training_rows(stage)
            inputs += self._stage_inputs(recipe, stage)
        if stage.parent:
            folders = []
        if stage.helper:
            helper = self.pretrained(helper_name(settings, stage.helper.setting))
            folders.append(ModelInput.of(str(helper.folder), helper))
        return PreparedModel(settings, pretrained, stage.describe(), stage, rows, folders, inputs)

    def _training_rows(self, stage: Stage) -> list[TokenStore]:
        """All that the stage and its teacher are trained on, as far as that is known yet."""
        rows = list(stage.training_stores().values())
        if stage.teacher:
            rows += [stage.data[name].store("unlabelled") for name in stage.unlabelled_tasks]
            rows += _rows_of(stage.teacher.history)
            if (folder := StageFolder(self._runtime.out, stage.name)).done:
                made = folder.stage().taught.values()  # they include the pairs that it made
                rows += map(open_store, filter(exists, made))
        return rows

    def task_inputs(self, task: Task, data: TaskData) -> list[Input]:
        return self._data_inputs.of(task, data)

    def _stage_inputs(self, recipe: Recipe, stage: Stage) -> list[Input]:
        inputs = code_inputs([method_class(recipe.method)])
        for name, data in stage.data.items():
            inputs += self.task_inputs(recipe.tasks[name], data)
        helper = helper_name(recipe, stage.helper.setting) if stage.helper else None
        for name in filter(None, [helper, teacher_name(recipe.distillation(), self._runtime.out)]):
            inputs.append(ModelInput.of(name, self.pretrained(name)))
        return inputs

    def request(
        self,
        model: PreparedModel,
        task: Task,
        evaluations: Sequence[Evaluation],
        asked: Evaluate | None,
    ) -> TaskRequest:
        """Those of a task's evaluations that the model and the task's splits allow."""
        name, common = evaluations[0].task, model.settings
        # A swapped pair is made from several rows, so it cannot count as one shot.
        task = task.model_copy(update={"swap_facts": False})
        few_shot = any(one.shots for one in evaluations)
        splits = ("train", *SCORED_SPLITS) if few_shot else SCORED_SPLITS
        tokenise = functools.partial(
            self._tokeniser.task_data, name, task, splits, model.pretrained
        )
        with self._fetching(task, splits):
            self._data_inputs.refresh(task, splits)
            data = tokenise(common)
        held_out = data.only("train").without_passages_of([data]).held_out
        if model.stage and name in model.stage.recipe.chosen_on:
            held_out = model.stage.data[name].only("dev").held_out | held_out
        data = data.model_copy(update={"held_out": held_out})
        if model.stage is None:
            model_checks.check_labels_to_evaluate(common, model.pretrained, data.kind, evaluations)
        evaluations = self._possible(evaluations, data, model, is_asked_for=asked is not None)
        if most_shots := max((one.shots for one in evaluations), default=0):
            SupportDraws(data).require(most_shots)
        ways = {one.adapt: adaptation(one.adapt) for one in evaluations if one.shots}
        if any(way.reads_texts for way in ways.values()) or _by_names(data, model):
            tokenise(common, with_texts=True)
        settings = {
            adapt: way.settings(asked, common) | way.files_used(model.description)
            for adapt, way in ways.items()
            if asked
        }
        dev_rows = np.unique(data.store("dev").rows).tolist() if "dev" in held_out else None
        all_rows = self._with_training_rows(data, task, model)
        by_name = {}
        for one in evaluations:
            own_settings = settings.get(one.adapt, {}) | code_identity([type(data.kind)])
            by_name[evaluation_name(one, data, common.precision, own_settings, dev_rows)] = one
        if not self._look_only and by_name.keys() - self._finished_evaluations(model):
            model_checks.try_evaluating(common, model.pretrained, data.kind)
        return TaskRequest(
            data=data,
            precision=common.precision,
            lengths=common.lengths(),
            evaluations=by_name,
            settings=settings,
            exposure=self._leaks.exposure(all_rows, model.description.learned_from),
            test_rows_in_training=self._leaks.test_rows_in_training(data, model.training_rows),
        )

    def _finished_evaluations(self, model: PreparedModel) -> set[str]:
        name = model.stage.name if model.stage else UNTRAINED + model.pretrained.digest
        return finished_evaluations(self._runtime.out, name)

    def _possible(
        self,
        evaluations: Sequence[Evaluation],
        data: TaskData,
        model: PreparedModel,
        is_asked_for: bool,
    ) -> list[Evaluation]:
        possible = list(evaluations)
        if not data.only(*SCORED_SPLITS).splits:
            if is_asked_for:
                raise UserError(f"{data.name} has no dev or test split to evaluate on")
            return []
        if "train" not in data.splits and any(one.shots for one in possible):
            self._warn(
                f"{data.name} has no train split to draw rows from, so it is evaluated at 0 shots "
                "only"
            )
            possible = [one for one in possible if not one.shots]
        can_predict = data.kind.choose_head(model.description.heads) or _by_names(data, model)
        if can_predict or all(one.shots for one in possible):
            return possible
        like = self._first_with_head.setdefault(data.kind.head_name, data.name)
        # The paper's tables have such cells, as their level of chance.
        if model.stage and not is_asked_for and not data.labels:
            self._warn(
                f"A stage with no trained head for tasks like {like} is scored with a random one"
            )
            return possible
        self._warn(f"A model with no head for tasks like {like} gets no score at 0 shots")
        return [one for one in possible if one.shots]

    def _with_training_rows(self, data: TaskData, task: Task, model: PreparedModel) -> TaskData:
        """Return `data` with its training split, if that needs no download."""
        if model.description.history:
            with suppress(UserError):
                for source in task.sources("train"):
                    fetch(source, self._runtime, download=False)
                splits = ("train", *SCORED_SPLITS)
                return self._tokeniser.task_data(
                    data.name, task, splits, model.pretrained, model.settings
                )
        return data


def _rows_of(history: Sequence[SeenTask]) -> list[TokenStore]:
    """Those of a model's training rows that are still in the cache."""
    return [open_store(seen.store) for seen in history if seen.store and exists(seen.store)]


def _by_names(data: TaskData, model: PreparedModel) -> bool:
    """Whether the task is predicted from its labels' names at 0 shots."""
    return data.kind.has_telling_names and not data.kind.choose_head(model.description.heads)
