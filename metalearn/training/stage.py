"""A stage: a recipe with its data and model on disk, named by all that decides its weights."""

from pathlib import Path
from typing import Any

from metalearn.data.corpus import Corpus
from metalearn.data.store import TokenStore
from metalearn.files import digest
from metalearn.methods import method_class
from metalearn.methods.distill import TAUGHT
from metalearn.model.description import Head, ModelDescription, SeenTask
from metalearn.records import Record, StoredRecord
from metalearn.tasks.base import TaskKind
from metalearn.tasks.prepared import TaskData, open_store
from metalearn.training.few_shot import labelled_rows
from metalearn.training.recipe import Recipe

# Raise this when a change in the code gives other weights for the same settings and data.
RESULTS_VERSION = 2


class HelperModel(Record):
    """The model that a task source uses, with the training tasks under its tokenizer."""

    setting: str
    """The section of the stage's settings that names it."""
    folder: Path
    digest: str
    data: dict[str, TaskData]


class TeacherModel(Record):
    """The teacher of a `distill` stage. With no `folder`, it is the stage's starting model."""

    folder: Path | None = None
    digest: str | None = None
    history: list[SeenTask] = []
    held_out: list[Path]
    """The token stores of the dev and test rows, which it must not teach."""


class Stage(StoredRecord):
    """All that a job needs to train one stage. It is kept as stage.json."""

    FORMAT = 2

    name: str
    recipe: Recipe
    parent: str | None
    """The name of the stage whose model this one starts from."""
    pretrained: Path
    """The folder of the experiment's `model`."""
    identity: dict[str, Any]
    """What the name is a hash of."""
    data: dict[str, TaskData]
    """The tasks that it trains on, with a dev split where it is chosen on that."""
    earlier: ModelDescription = ModelDescription()
    """The description of the model that it starts from."""
    helper: HelperModel | None = None
    teacher: TeacherModel | None = None
    taught: dict[str, Path] = {}
    """By task, the token store of the rows that the teacher labelled. Its job fills this in."""
    target_data: TaskData | None = None
    """For the analysis of its representations. It has no part in training."""

    @property
    def kinds(self) -> dict[str, TaskKind]:
        """By task, and by each name in `training_stores`."""
        kinds = {name: task.kind for name, task in self.data.items()}
        return kinds | {name + TAUGHT: kinds[name] for name in self.taught}

    @property
    def labelled_tasks(self) -> list[str]:
        return [name for name, task in self.data.items() if "train" in task.splits]

    @property
    def unlabelled_tasks(self) -> list[str]:
        return [name for name, task in self.data.items() if "unlabelled" in task.splits]

    @property
    def exported(self) -> TaskData:
        """The task whose head transformers loads from the exported model."""
        return self.data[self.identity["exported"]]

    @property
    def heads(self) -> list[Head]:
        """The heads that it trains, with the exported one first."""
        if head := method_class(self.recipe.method).only_head:
            return [head]
        return _distinct([task.kind.own_head for task in (self.exported, *self.data.values())])

    @property
    def sampling_seed(self) -> int:
        """The seed for batches. It changes when a task is trained again, to draw new ones."""
        recipe = self.recipe
        repeats = sum(seen.name in self.data for seen in self.earlier.history)
        if not repeats or (recipe.parent and recipe.parent.label != recipe.label):
            return recipe.seed
        return int(digest([recipe.seed, repeats])[:8], 16)

    def describe(self, earlier_heads: list[Head] | None = None) -> ModelDescription:
        """Describe the model that this stage produces, which keeps the heads it started with."""
        seen = [self._seen_with_labels(self.data[name]) for name in self.labelled_tasks]
        seen += [
            self.data[name].seen(self.taught.get(name), unlabelled=True)
            for name in self.unlabelled_tasks
        ]
        through_teacher = self.teacher.history if self.teacher else []
        kept = self.earlier.heads if earlier_heads is None else earlier_heads
        return self.earlier.model_copy(
            update={
                "heads": _distinct([*self.heads, *kept]),
                "history": [*self.earlier.history, *seen],
                "teachers_history": [*self.earlier.teachers_history, *through_teacher],
                "lengths": self.recipe.lengths(),
                "precision": self.recipe.precision,
            }
        )

    def _seen_with_labels(self, task: TaskData) -> SeenTask:
        most_rows = task.max_rows.train
        if task.name == self.recipe.few_shot_task:
            most_rows = self.recipe.settings["examples_per_class"] * max(1, len(task.kind.labels))
        return task.seen(task.splits["train"].store).model_copy(update={"most_rows": most_rows})

    def store(self, task: TaskData, split: str) -> TokenStore:
        """The rows of a split that the stage uses."""
        store = task.store(split)
        if split == "train" and task.name == self.recipe.few_shot_task and task.train_rows is None:
            return labelled_rows(store, self.recipe)
        return store

    def corpus(self, tasks: list[str], split: str) -> Corpus:
        return Corpus({name: self.store(self.data[name], split) for name in tasks})

    def training_stores(self) -> dict[str, TokenStore]:
        """The labelled rows of each task, and then those that the teacher has labelled."""
        stores = {name: self.store(self.data[name], "train") for name in self.labelled_tasks}
        for name, folder in self.taught.items():
            store = open_store(folder)
            stores[name + TAUGHT] = store.where(store.classes >= 0)
        return stores


def stage_identity(
    recipe: Recipe,
    settings: dict[str, Any],
    start: str,
    data: dict[str, TaskData],
    target: TaskData | None,
    helper: HelperModel | None,
    teacher: TeacherModel | None = None,
) -> dict[str, Any]:
    """All that decides a stage's weights. A task that it is only scored on is no part of it.

    `start` is its parent's name, or else the digest of its starting model.
    """
    if helper:
        settings = settings | {helper.setting: settings[helper.setting] | {"model": helper.digest}}
    if teacher:
        settings = settings | {"teacher": teacher.digest}
    return {
        "version": RESULTS_VERSION,
        "label": recipe.label,
        "start": start,
        **recipe.model_dump(mode="json", include={"seed", "precision", "dropout"}),
        "lengths": recipe.lengths().model_dump(),
        "settings": settings,
        "data": {name: task.identity() for name, task in data.items()},
        "few_shot_task": recipe.few_shot_task,
        "exported": _exported_task(data, target),
        "held_out": {name: digest(task.held_out) for name, task in data.items() if task.held_out},
    }


def stage_name(identity: dict[str, Any]) -> str:
    return f"{identity['label']}-{identity['settings']['method']}-{digest(identity)[:12]}"


def _exported_task(data: dict[str, TaskData], target: TaskData | None) -> str:
    """Return the target, or else the first task with its kind and labels, or else the first."""
    if target and target.name in data:
        return target.name
    for name, task in data.items():
        if target and (task.task.kind, task.labels) == (target.task.kind, target.labels):
            return name
    return next(iter(data))


def _distinct(heads: list[Head]) -> list[Head]:
    by_name: dict[str, Head] = {}
    for head in heads:
        by_name.setdefault(head.name, head)
    return list(by_name.values())
