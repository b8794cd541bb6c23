"""Planning experiments as a tree of models, in which shared work appears only once."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metalearn.config.settings import Evaluate, Experiment, ModelSettings, Runtime, Task
from metalearn.errors import NotOnDisk, UserError
from metalearn.evaluation.adapt import adaptation
from metalearn.evaluation.records import Evaluation, Exposure
from metalearn.evaluation.request import TaskRequest, asked_evaluations, narrowed, own_head
from metalearn.files import digest
from metalearn.methods import method_class
from metalearn.model.pretrained import Pretrained
from metalearn.runs.execute import Work
from metalearn.runs.facts import recipe_facts
from metalearn.runs.folders import UNTRAINED
from metalearn.runs.inputs import Input, ModelInput, by_key
from metalearn.runs.job_tree import JobTree
from metalearn.runs.manifest import CellFacts, CellRecord, Manifest
from metalearn.runs.migration import migrate
from metalearn.runs.prepare import PreparedModel, Preparer
from metalearn.runs.shapes import Encoder
from metalearn.runs.workload import SplitSize, Workload
from metalearn.tasks import task_kind
from metalearn.training.recipe import Recipe, evaluated_tasks, named_tasks, recipes
from metalearn.training.stage import Stage
from metalearn.user_code import code_digest

UNPREPARED = "unprepared-"
"""It marks the name of a model whose files or data were not on disk to look at."""


@dataclass
class PlannedModel:
    """A stage or an untrained model, with the evaluations that any experiment asks of it."""

    name: str
    """A placeholder, if its data or model was not on disk to look at."""
    parent: str | None
    runtime: Runtime
    recipe: Recipe | None
    stage: Stage | None
    folder: Path | None
    """The folder of the pretrained model that the experiment starts from."""
    reads: list[ModelInput]
    """The users' model folders that its own job reads."""
    settings: ModelSettings
    read_encoder: Callable[[Path], Encoder]
    tasks: dict[str, Task] = field(default_factory=dict)
    """Every task that it is trained or evaluated on."""
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    with_stage: set[str] = field(default_factory=set)
    """The evaluations for `target` and `score`, which the stage's own job makes."""
    requests: list[TaskRequest] = field(default_factory=list)
    saving: set[str] = field(default_factory=set)
    """The evaluations that keep their adapted model."""
    tuning: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The settings of a stage, for each evaluation that fine-tunes."""

    @property
    def encoder(self) -> Encoder:
        folder = self.folder
        return self.read_encoder(folder) if folder else Encoder.assumed(self.settings.model)

    @property
    def teacher(self) -> Path | None:
        """The folder of its teacher, if that is another model."""
        return self.stage.teacher.folder if self.stage and self.stage.teacher else None

    @functools.cached_property
    def workload(self) -> Workload:
        assert self.recipe, "it is a stage"
        return Workload.of_stage(self.stage) if self.stage else Workload.of_recipe(self.recipe)

    def split_size(self, task: str, split: str) -> SplitSize:
        """The size of a split of one of its tasks, which is a guess if that has not been read."""
        prepared = [request.data for request in self.requests]
        prepared += self.stage.data.values() if self.stage else []
        for data in prepared:
            if data.name == task and split in data.splits:
                return SplitSize.of(data, split)
        return SplitSize.guessed(self.tasks[task], split, self.settings)

    def training(self, wanted: set[str], only_if_outdated: bool = False) -> Work:
        requests = narrowed(self.requests, wanted & self.with_stage)
        classes: list[type] = [type(request.data.kind) for request in requests]
        if self.stage:
            classes += [
                method_class(self.stage.recipe.method),
                *map(type, self.stage.kinds.values()),
            ]
        return Work(
            model=self.name,
            stage=self.stage,
            requests=requests,
            only_if_outdated=only_if_outdated,
            models=self.reads,
            code=_code_digests(classes),
        )

    def evaluating(self, names: set[str]) -> Work:
        requests = narrowed(self.requests, names)
        return Work(
            model=self.name,
            folder=None if self.recipe else self.folder,
            requests=requests,
            models=[] if self.recipe else self.reads,
            code=_code_digests([type(request.data.kind) for request in requests]),
        )


def _code_digests(classes: Sequence[type]) -> dict[str, str]:
    return {
        f"{cls.__module__}:{cls.__qualname__}": found
        for cls in classes
        if (found := code_digest(cls))
    }


@dataclass(frozen=True)
class PlannedExperiment:
    """One experiment's part of a plan."""

    evaluations: dict[str, list[str]]
    """The names of each of its models' evaluations. The models are in the order of training."""
    scored: dict[str, list[str]]
    """Of those, the ones for `target` and `score`."""
    facts: CellFacts
    inputs: list[str]
    """The keys of the plan's inputs that its results are made from."""

    @property
    def last_model(self) -> str:
        return list(self.evaluations)[-1]


class Plan:
    """Experiments are added one by one, and share what they have in common."""

    def __init__(self, runtime: Runtime, dry_run: bool = False) -> None:
        self.out, self._dry_run = runtime.out, dry_run
        self.models: dict[str, PlannedModel] = {}
        """Parents come before their children."""
        self.wanted: dict[str, set[str]] = {}
        """The models of the experiments that are to run, each with its evaluations."""
        self.inputs: dict[str, Input] = {}
        self._fetching, self._looking = Preparer(runtime), Preparer(runtime, look_only=True)
        self._read_encoder = functools.cache(Encoder.read)
        migrate(self.out)

    @property
    def stages(self) -> dict[str, str | None]:
        """The wanted stages, each with its parent."""
        return {
            name: model.parent
            for name, model in self.models.items()
            if model.recipe and name in self.wanted
        }

    @property
    def jobs(self) -> JobTree:
        return JobTree(self.out, self.stages, self.wanted)

    def add(self, experiment: Experiment, origin: str, wanted: bool = True) -> PlannedExperiment:
        """Add an experiment's models and evaluations to the plan.

        One that is not `wanted` fetches nothing, and is added only so that tables list it.
        """
        chain, asked = recipes(experiment, origin), few_shot_evaluations(experiment, origin)
        preparer = self._fetching if wanted and not self._dry_run else self._looking

        def attempt[T](prepare: Callable[..., T], *arguments: Any) -> T | None:
            try:
                return prepare(*arguments)
            except UserError as error:
                if preparer is self._fetching or (wanted and not isinstance(error, NotOnDisk)):
                    raise
                return None

        def ask(
            model: PlannedModel,
            prepared: PreparedModel | None,
            some: list[Evaluation],
            section: Evaluate | None,
        ) -> list[str]:
            (task,) = named_tasks(experiment, [some[0].task], origin).values()
            request = prepared and attempt(preparer.request, prepared, task, some, section)
            found = request.evaluations if request else _placeholders(some, task, section)
            model.evaluations |= found
            model.tasks[some[0].task] = task
            if section and (tuned := {name: one for name, one in found.items() if _trains(one)}):
                ways = {one.adapt for one in tuned.values()}
                given = {way: adaptation(way).settings(section, experiment) for way in ways}
                model.tuning |= {name: given[one.adapt]["training"] for name, one in tuned.items()}
                model.saving.update(tuned if section.save_models else ())
            if request:
                model.requests.append(request)
                exposures[request.data.name] = request.exposure
                if found:
                    inputs.extend(preparer.task_inputs(task, request.data))
            return list(found)

        scored: dict[str, list[str]] = {}
        exposures: dict[str, Exposure] = {}
        inputs: list[Input] = []
        start = attempt(preparer.pretrained, experiment.model)
        steps: Sequence[ModelSettings] = chain or [experiment]
        for settings in steps:
            prepared = attempt(preparer.model, settings)
            exposures.clear()  # a parent's would understate what a stage that is unprepared sees
            inputs += prepared.inputs if prepared else []
            model = self._model(settings, prepared, start, next(reversed(scored), None), experiment)
            tasks = scored_tasks(settings, experiment)
            scored[model.name] = []
            for task in tasks:
                scored[model.name] += ask(model, prepared, [own_head(task)], None)
            model.with_stage.update(scored[model.name])
        few_shot = [
            name for some in asked for name in ask(model, prepared, some, experiment.evaluate)
        ]
        evaluations = scored | {model.name: list(dict.fromkeys(few_shot + scored[model.name]))}
        if asked and not few_shot:
            raise UserError(
                f"{origin}: nothing can be evaluated. At 0 shots the model needs a head for a "
                "task's labels, or names in words, and above that a task needs a train split"
            )
        if wanted:
            for name, names in evaluations.items():
                self.wanted.setdefault(name, set()).update(names)
        facts = recipe_facts(chain[-1]) if chain else _untrained_facts(experiment, origin)
        if experiment.target in exposures:
            facts = facts.with_exposure(exposures[experiment.target])
        self.inputs |= (keyed := by_key(inputs))
        return PlannedExperiment(evaluations, scored, facts, list(keyed))

    def manifest(
        self, name: str, cells: list[CellRecord], runtime: Runtime, **shown: Any
    ) -> Manifest:
        """Return the grid's record. `shown` holds the grid settings to store in it."""
        models = self.models.values()
        return Manifest(
            out=self.out,
            name=name,
            cells=cells,
            parents={model.name: model.parent for model in models if model.recipe},
            evaluations={name: one for model in models for name, one in model.evaluations.items()},
            wanted={model.name: list(model.evaluations) for model in models},
            starting_models=sorted(
                {path.resolve() for one in models for path in (one.folder, one.teacher) if path}
            ),
            inputs=self.inputs,
            wandb=runtime.wandb.model_dump(),
            **shown,
        )

    def _model(
        self,
        settings: ModelSettings,
        prepared: PreparedModel | None,
        start: Pretrained | None,
        parent: str | None,
        experiment: Experiment,
    ) -> PlannedModel:
        recipe = settings if isinstance(settings, Recipe) else None
        if prepared and prepared.stage:
            name = prepared.stage.name
        elif prepared:
            name = UNTRAINED + prepared.pretrained.digest[:16]
        elif recipe:
            name = f"{recipe.label}-{recipe.method}-{UNPREPARED}{recipe.training_key[:8]}"
        else:
            name = f"{UNTRAINED}{UNPREPARED}{digest(settings.model)[:5]}"
        if name not in self.models:
            stage = prepared.stage if prepared else None
            start = prepared.pretrained if prepared else start
            folder, reads = start.folder if start else None, prepared.folders if prepared else []
            runtime, read = experiment.runtime(), self._read_encoder
            self.models[name] = PlannedModel(
                name, parent, runtime, recipe, stage, folder, reads, settings, read
            )
        self.models[name].tasks |= recipe.tasks if recipe else {}
        return self.models[name]


def scored_tasks(settings: ModelSettings, experiment: Experiment) -> list[str]:
    """The tasks that a stage, or else the untrained model, is scored on with its own heads."""
    if isinstance(settings, Recipe):
        return settings.scored_on
    return sorted({*experiment.score, *filter(None, [experiment.target])})


def few_shot_evaluations(experiment: Experiment, origin: str) -> list[list[Evaluation]]:
    """What the `evaluate` section asks for, task by task. Its settings are checked."""
    if experiment.evaluate is None:
        return []
    names = evaluated_tasks(experiment, origin)
    tasks = named_tasks(experiment, names, origin)
    asked = [
        asked_evaluations(name, task_kind(tasks[name].kind), experiment.evaluate) for name in names
    ]
    for way in {one.adapt for some in asked for one in some if one.shots}:
        adaptation(way).settings(experiment.evaluate, experiment)
    return asked


def _trains(evaluation: Evaluation) -> bool:
    return bool(evaluation.shots) and adaptation(evaluation.adapt).trains


def _placeholders(
    evaluations: list[Evaluation], task: Task, asked: Evaluate | None
) -> dict[str, Evaluation]:
    """Names for evaluations whose data or model is not on disk to look at."""
    tuning = asked.finetune if asked else {}
    named = {}
    for one in evaluations:
        if (task.dev or task.test) and (task.train or not one.shots):
            key = digest([one.model_dump(), task.model_dump_json(), one.shots and tuning])
            named[f"{one.task}-{UNPREPARED}{key[:10]}"] = one
    return named


def _untrained_facts(experiment: Experiment, origin: str) -> CellFacts:
    facts = CellFacts(model=experiment.model, seed=experiment.seed, target=experiment.target)
    if experiment.target is None:
        return facts
    (task,) = named_tasks(experiment, [experiment.target], origin).values()
    return facts.model_copy(update={"kind": task.kind, "language": task.language})
