"""Planning experiments as a tree of models, in which shared work appears only once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from metalearn.config.documents import GRIDS, locate
from metalearn.config.grid import Cell, Grid, load_grid
from metalearn.config.settings import Evaluate, Experiment, ModelSettings, Runtime, Task
from metalearn.errors import NotOnDisk, UserError
from metalearn.evaluation.adapt import adaptation
from metalearn.evaluation.records import Evaluation
from metalearn.evaluation.request import TaskRequest, asked_evaluations, narrowed, own_head
from metalearn.files import digest
from metalearn.runs.execute import Work
from metalearn.runs.facts import differences, recipe_facts
from metalearn.runs.folders import UNTRAINED
from metalearn.runs.job_tree import JobTree
from metalearn.runs.manifest import CellFacts, CellRecord, Manifest
from metalearn.runs.prepare import PreparedModel, Preparer
from metalearn.tasks import task_kind
from metalearn.training.recipe import (
    Recipe,
    evaluated_tasks,
    named_tasks,
    recipes,
    warn_of_idle_settings,
)
from metalearn.training.stage import Stage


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
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    with_stage: set[str] = field(default_factory=set)
    """The evaluations for `target` and `score`, which the stage's own job makes."""
    requests: list[TaskRequest] = field(default_factory=list)

    def saving_a_model(self) -> set[str]:
        """The evaluations that keep their adapted model."""
        return {
            name
            for request in self.requests
            for name, one in request.evaluations.items()
            if request.settings.get(one.adapt, {}).get("save_model")
        }

    def training(self, wanted: set[str]) -> Work:
        return Work(
            model=self.name,
            stage=self.stage,
            requests=narrowed(self.requests, wanted & self.with_stage),
        )

    def evaluating(self, names: set[str]) -> Work:
        folder = None if self.recipe else self.folder
        return Work(model=self.name, folder=folder, requests=narrowed(self.requests, names))


@dataclass(frozen=True)
class PlannedExperiment:
    """One experiment's part of a plan."""

    evaluations: dict[str, list[str]]
    """The names of each of its models' evaluations. The models are in the order of training."""
    scored: dict[str, list[str]]
    """Of those, the ones for `target` and `score`."""
    facts: CellFacts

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
        self._fetching, self._looking = Preparer(runtime), Preparer(runtime, look_only=True)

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
            if request:
                model.requests.append(request)
                zero_shot[request.data.name] = request.zero_shot
            return list(found)

        scored: dict[str, list[str]] = {}
        zero_shot: dict[str, bool] = {}
        steps: Sequence[ModelSettings] = chain or [experiment]
        for settings in steps:
            prepared = attempt(preparer.model, settings)
            model = self._model(settings, prepared, next(reversed(scored), None), experiment)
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
                "task's labels, and above that a task needs a train split"
            )
        if wanted:
            for name, names in evaluations.items():
                self.wanted.setdefault(name, set()).update(names)
        facts = recipe_facts(chain[-1]) if chain else _untrained_facts(experiment, origin)
        if experiment.target in zero_shot:
            facts = facts.model_copy(update={"zero_shot": zero_shot[experiment.target]})
        return PlannedExperiment(evaluations, scored, facts)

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
            starting_models=sorted({model.folder.resolve() for model in models if model.folder}),
            wandb=runtime.wandb.model_dump(),
            **shown,
        )

    def _model(
        self,
        settings: ModelSettings,
        prepared: PreparedModel | None,
        parent: str | None,
        experiment: Experiment,
    ) -> PlannedModel:
        recipe = settings if isinstance(settings, Recipe) else None
        if prepared and prepared.stage:
            name = prepared.stage.name
        elif prepared:
            name = UNTRAINED + prepared.pretrained.digest[:16]
        elif recipe:
            name = f"{recipe.label}-{recipe.method}-unprepared-{recipe.training_key[:8]}"
        else:
            name = f"{UNTRAINED}unprepared-{digest(settings.model)[:5]}"
        if name not in self.models:
            stage = prepared.stage if prepared else None
            folder = prepared.pretrained.folder if prepared else None
            self.models[name] = PlannedModel(
                name, parent, experiment.runtime(), recipe, stage, folder
            )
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


def _placeholders(
    evaluations: list[Evaluation], task: Task, asked: Evaluate | None
) -> dict[str, Evaluation]:
    """Names for evaluations whose data or model is not on disk to look at."""
    tuning = asked.finetune if asked else {}
    named = {}
    for one in evaluations:
        if (task.dev or task.test) and (task.train or not one.shots):
            key = digest([one.model_dump(), task.model_dump_json(), one.shots and tuning])
            named[f"{one.task}-unprepared-{key[:10]}"] = one
    return named


def _untrained_facts(experiment: Experiment, origin: str) -> CellFacts:
    facts = CellFacts(model=experiment.model, seed=experiment.seed, target=experiment.target)
    if experiment.target is None:
        return facts
    (task,) = named_tasks(experiment, [experiment.target], origin).values()
    return facts.model_copy(update={"kind": task.kind, "language": task.language})


def cell_record(
    cell: Cell, seeds: Sequence[PlannedExperiment], unlike: Sequence[str] = ()
) -> CellRecord:
    return CellRecord(
        labels=cell.labels,
        models=list(dict.fromkeys(seed.last_model for seed in seeds)),
        evaluations=seeds[0].evaluations[seeds[0].last_model],
        facts=seeds[0].facts,
        evaluates=cell.experiments[0].evaluate is not None,
        baseline=cell.baseline,
        published=cell.published,
        citation=cell.citation,
        unlike=list(unlike),
    )


def plan_grid(
    grid: Grid, cells: Sequence[Cell], chosen: Sequence[Cell], dry_run: bool
) -> tuple[Plan, Manifest]:
    """Check every cell's settings, and only then fetch and tokenise for the `chosen` ones."""
    for cell in cells:
        for experiment in cell.experiments:
            recipes(experiment, f"{grid.name}, cell {cell.name}")
            few_shot_evaluations(experiment, f"{grid.name}, cell {cell.name}")
            experiment.with_ranks(experiment.parallel.ranks)
            if experiment.out != grid.runtime.out:
                raise UserError(f"{grid.name}: all cells of a grid must have the same `out`")
    warn_of_idle_settings([experiment for cell in cells for experiment in cell.experiments])

    plan = Plan(grid.runtime, dry_run)
    chosen_ids = set(map(id, chosen))
    planned = {}
    # Chosen cells go first, so that the others find the data that they share with them.
    for cell in sorted(cells, key=lambda cell: id(cell) not in chosen_ids):
        try:
            planned[id(cell)] = [
                plan.add(one, grid.name, id(cell) in chosen_ids) for one in cell.experiments
            ]
        except UserError as error:
            raise UserError(f"{error} (in {grid.name}, cell {cell.name})") from None
    unlike = _unlike_published(grid)
    records = [cell_record(cell, planned[id(cell)], unlike(cell)) for cell in cells]
    shown = grid.settings.model_dump(include={"quoted", "quoted_by_type", "note", "keep_models"})
    return plan, plan.manifest(grid.name, records, grid.runtime, **shown)


def _unlike_published(grid: Grid) -> Callable[[Cell], list[str]]:
    """Return a function that lists how a cell's settings differ from its published figure's."""
    reference = grid.settings.published_with
    originals = load_grid(locate(reference, GRIDS, beside=GRIDS)).cells() if reference else []
    by_figure = {cell.published_as: cell for cell in originals}

    def unlike(cell: Cell) -> list[str]:
        original = by_figure.get(cell.published_as)
        if not original:
            return []
        ours = recipes(cell.experiments[0], grid.name)
        theirs = recipes(original.experiments[0], grid.name)
        return differences(ours[-1], theirs[-1]) if ours and theirs else []

    return unlike
