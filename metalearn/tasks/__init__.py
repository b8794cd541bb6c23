"""Task kinds. Each owns its reader, features, head, loss, decoding and metrics."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path

from metalearn.config.documents import Document, validate
from metalearn.config.settings import Task
from metalearn.errors import UserError, suggestion
from metalearn.tasks.base import TaskKind
from metalearn.tasks.guess import kind_of_file
from metalearn.user_code import code_parts

# Import paths rather than classes, so that other ranks can find a user's kind too.
KINDS = {
    "classification": "metalearn.tasks.classification:Classification",
    "nli": "metalearn.tasks.nli:NLI",
    "qa": "metalearn.tasks.qa.kind:QA",
    "drop": "metalearn.tasks.drop.number_aware:NumberAwareDrop",
    "drop-span": "metalearn.tasks.drop.span_only:SpanOnlyDrop",
}


def register_task_kind(kind: type[TaskKind]) -> None:
    """Make `kind: NAME` valid. Other ranks must be able to import the class's module."""
    KINDS[kind.name] = f"{kind.__module__}:{kind.__qualname__}"
    code_parts(kind)  # read now, while its files are still what was imported


def task_kind(name: str, labels: Sequence[str] = ()) -> TaskKind:
    """The kind with this name, for a task with these labels or else with the kind's own."""
    if name not in KINDS:
        raise UserError(f"unknown task kind '{name}', {suggestion(name, KINDS)}")
    kind: TaskKind = pkgutil.resolve_name(KINDS[name])()
    return kind.with_labels(labels)


def task_for_file(path: Path, settings: Document) -> tuple[Task, TaskKind]:
    """How to read a bare file: a task with `settings`, and its kind with the file's labels."""
    task = validate(Task, {key: value for key, value in settings.items() if value}, str(path))
    if not settings.get("kind"):
        task = task.model_copy(update={"kind": kind_of_file(path, task)})
    kind = task_kind(task.kind)
    return task, kind.with_labels(kind.find_labels([(path, task)], task.language))
