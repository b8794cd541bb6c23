"""An experiment's stages as its settings alone define them, before any data or model is touched."""

import logging
from collections.abc import Sequence
from typing import Any, Literal

from metalearn.config.documents import validate
from metalearn.config.experiment import known_tasks
from metalearn.config.settings import SPLITS, Experiment, Lengths, MaxRows, StageSettings, Task
from metalearn.data.sources import without_credentials
from metalearn.errors import UserError, suggestion
from metalearn.files import digest
from metalearn.methods import METHODS, method_class
from metalearn.tasks import task_kind
from metalearn.tasks.base import TaskKind

log = logging.getLogger(__name__)

Role = Literal["train", "finetune"]
COMMON_SETTINGS = {
    "model",
    "seed",
    "precision",
    "dropout",
    "max_rows",
    "target",
    "score",
    *Lengths.model_fields,
}
_DEFAULT_EPOCHS: dict[Role, float] = {"train": 2, "finetune": 5}


class Recipe(Lengths):
    role: Role
    parent: Recipe | None
    model: str
    seed: int
    precision: str
    dropout: float
    max_rows: MaxRows
    settings: dict[str, Any]
    """The method's settings, with every default filled in."""
    tasks: dict[str, Task]
    """The tasks that are trained on or scored."""
    target: str | None
    score: list[str]
    trained_on: list[str]
    chosen_on: list[str]
    """The tasks whose mean dev score picks the model."""
    scored: list[tuple[str, str]]
    """Tasks and splits."""

    @property
    def key(self) -> str:
        """Equal for recipes that must give the same stage."""
        return digest(self.model_dump(mode="json"))[:16]

    @property
    def method(self) -> str:
        return str(self.settings["method"])

    @property
    def kinds(self) -> dict[str, TaskKind]:
        return {name: task_kind(task.kind) for name, task in self.tasks.items()}

    @property
    def kind(self) -> TaskKind:
        """What the exported model is for: the target's kind, or else that of the first training task."""
        return self.kinds[self.target or self.trained_on[0]]

    @property
    def language(self) -> str | None:
        return self.tasks[self.target or self.trained_on[0]].language

    @property
    def dreca(self) -> dict[str, Any] | None:
        return self.settings.get("dreca")

    @property
    def splits(self) -> list[tuple[str, str]]:
        return [(task, "train") for task in self.trained_on] + self.scored

    @property
    def zero_shot(self) -> bool:
        """Whether the model has seen nothing of the target's kind in the target's language."""
        return self.target is not None and not self._has_seen(self.tasks[self.target])

    @property
    def facts(self) -> dict[str, Any]:
        """The few things that tell a grid's cells apart. `languages` are those of the first stage, if it trains."""
        first = self.parent or self
        trains = first.role == "train"
        tasks = {name: first.tasks[name] for name in first.trained_on} if trains else {}
        languages = {
            task.language if task.language and task.kind == "nli" else name
            for name, task in tasks.items()
        }
        return {
            "model": self.model,
            "method": first.method if trains else "none",
            "shot": first.settings.get("shot", self.settings.get("shot")),
            "languages": "+".join(sorted(languages)) or "none",
            "finetune": self.method if self.role == "finetune" else "none",
            "tasks": [name for name in first.trained_on if name != self.target] if trains else [],
            "dreca": bool(first.dreca),
            "examples_per_class": self.settings["examples_per_class"],
            "seed": self.seed,
            "target": self.target,
            "kind": self.kind.name,
            "language": self.language,
            "zero_shot": self.zero_shot,
        }

    def without_credentials(self) -> Recipe:
        """For storing: once the data is on disk, no password or token in a URL is needed."""
        tasks = {name: without_credentials(task) for name, task in self.tasks.items()}
        return self.model_copy(
            update={"tasks": tasks, "parent": self.parent and self.parent.without_credentials()}
        )

    def method_settings(self) -> StageSettings:
        return method_class(self.method).Settings.model_validate(self.settings)

    def for_target(self, target: str | None) -> Recipe:
        """How a stage that several targets share looks to one of them."""
        return self.model_copy(update={"target": target})

    def _has_seen(self, target: Task) -> bool:
        return any(_alike(self.tasks[name], target) for name in self.trained_on) or (
            self.parent is not None and self.parent._has_seen(target)
        )


def _alike(task: Task, target: Task) -> bool:
    same_language = (
        task.kind == target.kind and task.language is not None and task.language == target.language
    )
    return same_language or any(source in target.train for source in task.train)


def recipes(experiment: Experiment, origin: str) -> list[Recipe]:
    made: list[Recipe] = []
    for role in _DEFAULT_EPOCHS:
        if getattr(experiment, role) is not None:
            made.append(_recipe(experiment, role, made[-1] if made else None, origin))
    if not made:
        raise UserError(
            f"{origin}: nothing to run. Give a `train` stage, a `finetune` stage, or both"
        )
    return made


def _recipe(experiment: Experiment, role: Role, parent: Recipe | None, origin: str) -> Recipe:
    settings, known, target = (
        _stage_settings(experiment, role, origin),
        known_tasks(experiment),
        experiment.target,
    )
    trained_on = settings.training_tasks()
    score = sorted({*experiment.score, *settings.score})
    held_out = sorted({*score, *filter(None, [target])})
    for name in (*trained_on, *held_out):
        if name not in known:
            raise UserError(f"{origin}: unknown task '{name}', {suggestion(name, known)}")
        sources = [source for split in SPLITS for source in known[name].sources(split)]
        if not task_kind(known[name].kind).has_passages and any(
            source.passages for source in sources
        ):
            raise UserError(
                f"{origin}: `passages` is for DROP, and {name} is a {known[name].kind} task"
            )
        if name in trained_on and not known[name].train:
            raise UserError(f"{origin}: task {name} has no train split")
    if settings.examples_per_class and target not in trained_on:
        raise UserError(
            f"{origin}: {role}.examples_per_class is about the target, which that stage does not train on"
        )
    method = method_class(settings.method)
    try:
        method.check_kinds(settings, {name: task_kind(known[name].kind) for name in trained_on})
        method.check_layout(settings, experiment)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    # A model that has not seen the target is never chosen on the target's dev set.
    chosen_on = [
        name
        for name in ([target] if target in trained_on else trained_on)
        if name and known[name].dev
    ]
    scored = {(name, split) for name in held_out or trained_on for split in ("dev", "test")}
    scored |= {(name, "dev") for name in chosen_on}
    # The stage is the same whichever of its own `score` is the target, unless that decides the choice or the export.
    if (
        target in settings.score
        and known[target].kind == known[trained_on[0]].kind
        and not settings.examples_per_class
    ):
        target = target if target in trained_on and len(trained_on) > 1 else None
    return Recipe(
        role=role,
        parent=parent,
        **experiment.model_dump(include=COMMON_SETTINGS) | {"target": target, "score": score},
        settings=settings.model_dump(mode="json", exclude={"score"}),
        tasks={name: known[name] for name in sorted({*trained_on, *held_out})},
        trained_on=trained_on,
        chosen_on=chosen_on,
        scored=sorted((name, split) for name, split in scored if getattr(known[name], split)),
    )


def _stage_settings(experiment: Experiment, role: Role, origin: str) -> StageSettings:
    given = {"method": "supervised", **getattr(experiment, role)}
    if role == "finetune" and experiment.target:
        given.setdefault("tasks", [experiment.target])
    if not given.get("tasks"):
        needed = "train.tasks" if role == "train" else "target"
        raise UserError(f"{origin}: the {role} stage has nothing to train on. Set {needed}")
    if given.get("steps") is None and given.get("epochs") is None:
        given["epochs"] = _DEFAULT_EPOCHS[role]
    for key in _of_other_methods(given):
        del given[key]
    settings = validate(method_class(str(given["method"])).Settings, given, origin, under=role)
    if not settings.add_target:
        return settings
    if not experiment.target:
        raise UserError(f"{origin}: {role}.add_target needs a target")
    return settings.model_copy(
        update={"tasks": sorted({*settings.tasks, experiment.target}), "add_target": False}
    )


def _of_other_methods(given: dict[str, Any]) -> set[str]:
    """Grids and sweeps cross methods with settings that only some of the methods have."""
    own = method_class(str(given.get("method", "supervised"))).Settings.model_fields
    return (
        given.keys()
        & {key for name in METHODS for key in method_class(name).Settings.model_fields} - own.keys()
    )


def warn_of_idle_settings(experiments: Sequence[Experiment]) -> None:
    """Name each setting that is given to a stage and that none of the experiments' methods has."""
    for role in _DEFAULT_EPOCHS:
        stages = [
            stage for experiment in experiments if (stage := getattr(experiment, role)) is not None
        ]
        idle = [_of_other_methods(stage) for stage in stages]
        used = {
            key
            for stage, ignored in zip(stages, idle, strict=True)
            for key in stage.keys() - ignored
        }
        for key in sorted(set().union(*idle) - used):
            log.warning("%s.%s has no effect: it belongs to another method", role, key)
