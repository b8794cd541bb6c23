"""An experiment's stages as its settings alone define them, before any file is touched."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from metalearn.config.documents import validate
from metalearn.config.experiment import known_tasks
from metalearn.config.settings import (
    SPLITS,
    Experiment,
    ModelSettings,
    Runtime,
    StageSettings,
    Task,
)
from metalearn.config.stages import StageSection, stage_sections
from metalearn.data.hints import task_hint
from metalearn.data.sources import without_credentials
from metalearn.engine.task_source import TaskSource
from metalearn.errors import UserError
from metalearn.files import digest
from metalearn.methods import METHODS, method_class
from metalearn.methods.distill import DistillSettings, check_teachable
from metalearn.tasks import task_kind
from metalearn.tasks.base import TaskKind
from metalearn.tasks.prepared import TRAINING_SPLITS

log = logging.getLogger(__name__)


class Recipe(ModelSettings):
    """One stage's settings, checked and complete."""

    label: str
    """The section that it was written in, which its name begins with."""
    for_target: bool
    """Whether it is the stage that adapts the model to the target."""
    parent: Recipe | None
    settings: dict[str, Any]
    """The method's settings as they were written, with every default filled in."""
    tasks: dict[str, Task]
    """Every task that the other fields name."""
    target: str | None
    trained_on: list[str]
    chosen_on: list[str]
    """The tasks whose mean dev score picks the model."""
    scored_on: list[str]
    """The tasks that it is scored on with its own heads."""
    evaluated_on: list[str] = []
    """The tasks of the experiment's `evaluate`."""
    held_out_of: list[str] = []
    """The tasks whose dev and test rows are kept out of its unlabelled ones."""

    @property
    def key(self) -> str:
        """Equal for recipes that must give the same stage and scores."""
        return digest(self.model_dump(mode="json"))[:16]

    @property
    def training_key(self) -> str:
        """Equal for recipes that must give the same stage, whatever they are scored on."""
        common = self.model_dump(
            mode="json", include={*ModelSettings.model_fields, "label", "chosen_on"}
        )
        tasks = {name: self.tasks[name].model_dump(mode="json") for name in self.trained_on}
        parent = self.parent and self.parent.training_key
        return digest(
            [common, tasks, self.method_settings().identity(), self.few_shot_task, parent]
        )

    @property
    def method(self) -> str:
        return str(self.settings["method"])

    @property
    def chain(self) -> list[Recipe]:
        """The stages from the first to this one."""
        return [*self.parent.chain, self] if self.parent else [self]

    @property
    def few_shot_task(self) -> str | None:
        """The task that `examples_per_class` cuts down, if it is set."""
        return self.target if self.settings["examples_per_class"] else None

    def method_settings(self) -> StageSettings:
        return method_class(self.method).Settings.model_validate(self.settings)

    def distillation(self) -> DistillSettings | None:
        """Its settings, if it learns from a teacher."""
        distills = issubclass(method_class(self.method).Settings, DistillSettings)
        return cast(DistillSettings, self.method_settings()) if distills else None

    def training_splits(self, name: str) -> list[str]:
        """Those of a task's splits that it trains on."""
        splits = TRAINING_SPLITS if self.distillation() else ["train"]
        return [split for split in splits if getattr(self.tasks[name], split)]

    def task_source(self) -> TaskSource | None:
        return method_class(self.method).task_source(self.method_settings())

    def for_storing(self, runtime: Runtime) -> Recipe:
        """Return the recipe with a checksum for each downloaded URL, and with no credentials."""
        tasks = {name: without_credentials(task, runtime) for name, task in self.tasks.items()}
        parent = self.parent and self.parent.for_storing(runtime)
        return self.model_copy(update={"tasks": tasks, "parent": parent})


def recipes(experiment: Experiment, origin: str) -> list[Recipe]:
    """The experiment's stages in order. `origin` names it in errors."""
    made: list[Recipe] = []
    for section in stage_sections(experiment, origin):
        made.append(_recipe(experiment, section, made[-1] if made else None, origin))
    return made


def evaluated_tasks(experiment: Experiment, origin: str) -> list[str]:
    """The tasks of the `evaluate` section."""
    if experiment.evaluate is None:
        return []
    if not (experiment.evaluate.tasks or experiment.target):
        raise UserError(f"{origin}: there is nothing to evaluate on. Set evaluate.tasks")
    return experiment.evaluate.tasks or [str(experiment.target)]


def named_tasks(experiment: Experiment, names: Iterable[str], origin: str) -> dict[str, Task]:
    """The settings of these tasks, each checked."""
    known, names = known_tasks(experiment), sorted(set(names))
    for name in names:
        if name not in known:
            raise UserError(f"{origin}: unknown task '{name}', {task_hint(name, known)}")
        task = known[name]
        ranges = [source.passages for split in SPLITS for source in task.sources(split)]
        if not task_kind(task.kind).has_passages and any(ranges):
            raise UserError(f"{origin}: `passages` is for DROP, and {name} is a {task.kind} task")
    return {name: known[name] for name in names}


def _recipe(
    experiment: Experiment, section: StageSection, parent: Recipe | None, origin: str
) -> Recipe:
    settings, target = _stage_settings(experiment, section, origin), experiment.target
    trained_on, evaluated_on = settings.training_tasks(), evaluated_tasks(experiment, origin)
    scored_on = sorted({*experiment.score, *settings.score, *filter(None, [target])})
    if not scored_on and not evaluated_on:
        scored_on = trained_on
    distills = isinstance(settings, DistillSettings)
    held_out_of = _measured_tasks(experiment, origin) if distills else []
    tasks = named_tasks(experiment, [*trained_on, *scored_on, *evaluated_on, *held_out_of], origin)
    _require_rows({name: tasks[name] for name in trained_on}, distills, origin)
    labelled = [name for name in trained_on if tasks[name].train]
    if settings.examples_per_class and target not in labelled:
        raise UserError(
            f"{origin}: {section.place}.examples_per_class is about the target, "
            "whose labelled rows that stage does not train on"
        )
    # A model that has not seen a task's labels is never chosen on that task's dev set.
    candidates = [target] if target and target in labelled else labelled
    if method_class(settings.method).only_head:
        candidates = []
    recipe = Recipe(
        **experiment.model_dump(include=set(ModelSettings.model_fields)),
        label=section.label,
        for_target=section.for_target,
        parent=parent,
        settings=settings.model_dump(mode="json"),
        tasks=tasks,
        target=target,
        trained_on=trained_on,
        chosen_on=[name for name in candidates if tasks[name].dev],
        scored_on=scored_on,
        evaluated_on=evaluated_on,
        held_out_of=held_out_of,
    )
    kinds = {name: task_kind(tasks[name].kind) for name in trained_on}
    try:
        method_class(settings.method).check_layout(settings, experiment)
        if all(kind.labels or kind.head != "classifier" for kind in kinds.values()):
            check_kinds(recipe, kinds)  # otherwise it has to wait for the files' labels
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    return recipe


def _measured_tasks(experiment: Experiment, origin: str) -> list[str]:
    """Every task that any stage is scored on, or takes unlabelled rows from."""
    names = {*experiment.score, *evaluated_tasks(experiment, origin)}
    for section in stage_sections(experiment, origin):
        settings = _stage_settings(experiment, section, origin)
        trained_on = named_tasks(experiment, settings.training_tasks(), origin)
        names.update(settings.score, (name for name in trained_on if trained_on[name].unlabelled))
    return sorted(names.union(filter(None, [experiment.target])))


def _require_rows(tasks: Mapping[str, Task], distills: bool, origin: str) -> None:
    for name, task in tasks.items():
        if not (task.train or (distills and task.unlabelled)):
            advice = ". `method: distill` learns from its unlabelled one" if task.unlabelled else ""
            raise UserError(f"{origin}: task {name} has no train split{advice}")
    if distills and not any(task.unlabelled for task in tasks.values()):
        raise UserError(
            f"{origin}: distill needs a task with `unlabelled` rows, "
            f"and there are none in {', '.join(tasks)}"
        )


def check_kinds(recipe: Recipe, kinds: Mapping[str, TaskKind]) -> None:
    """Raise a UserError if the stage cannot train on tasks of these kinds."""
    method_class(recipe.method).check_kinds(recipe.method_settings(), kinds)
    if source := recipe.task_source():
        source.check_kinds(kinds)
    if settings := recipe.distillation():
        taught = {name: kind for name, kind in kinds.items() if recipe.tasks[name].unlabelled}
        check_teachable(settings, taught)
    orders: dict[str, list[str]] = {}
    for task, kind in kinds.items():
        order = [label.casefold() for label in kind.own_head.labels]
        if orders.setdefault(kind.head_name, order) != order:
            raise UserError(
                f"{task} has another task's labels in another order, so they cannot share a head"
            )


def _stage_settings(experiment: Experiment, section: StageSection, origin: str) -> StageSettings:
    idle = _of_other_methods(section.settings)
    given = {key: value for key, value in section.settings.items() if key not in idle}
    settings_class = method_class(str(given["method"])).Settings
    settings = validate(settings_class, given, origin, under=section.place)
    if not settings.add_target:
        return settings
    if not experiment.target:
        raise UserError(f"{origin}: {section.place}.add_target needs a target")
    tasks = sorted({*settings.tasks, experiment.target})
    return settings.model_copy(update={"tasks": tasks, "add_target": False})


def _of_other_methods(given: dict[str, Any]) -> set[str]:
    """The given settings that only other methods have. Grids cross methods with such settings."""
    own = method_class(str(given["method"])).Settings.model_fields
    of_any = {key for name in METHODS for key in method_class(name).Settings.model_fields}
    return (given.keys() & of_any) - own.keys()


def warn_of_idle_settings(experiments: Sequence[Experiment]) -> None:
    """Name each setting that is given to a stage and that none of the experiments' methods has."""
    idle, used = set[str](), set[str]()
    for experiment in experiments:
        for section in stage_sections(experiment, ""):
            ignored = _of_other_methods(section.settings)
            for key in section.settings:
                (idle if key in ignored else used).add(f"{section.place}.{key}")
    for setting in sorted(idle - used):
        log.warning("%s has no effect: it belongs to another method", setting)
