"""Task kinds. Each owns its reader, features, loss, decoding and metric."""

import itertools
import pkgutil
import re
from pathlib import Path

from metalearn.config.documents import Document, validate
from metalearn.config.settings import Task
from metalearn.data.text import Lines
from metalearn.errors import UserError, suggestion
from metalearn.tasks.base import TaskKind

# Import paths rather than classes, so that other ranks can find a user's kind too.
KINDS = {
    "nli": "metalearn.tasks.nli:NLI",
    "qa": "metalearn.tasks.qa.kind:QA",
    "drop": "metalearn.tasks.drop.number_aware:NumberAwareDrop",
    "drop-span": "metalearn.tasks.drop.span_only:SpanOnlyDrop",
}
_KEYS_OF_KINDS = {"drop": "qa_pairs", "qa": "paragraphs|qas|answers"}


def register_task_kind(kind: type[TaskKind]) -> None:
    """Make `kind: NAME` valid. To run on several ranks, the class must be in a module that they can import."""
    KINDS[kind.name] = f"{kind.__module__}:{kind.__qualname__}"


def task_kind(name: str) -> TaskKind:
    if name not in KINDS:
        raise UserError(f"unknown task kind '{name}', {suggestion(name, KINDS)}")
    return pkgutil.resolve_name(KINDS[name])()


def kind_of_file(path: Path) -> str:
    """For commands that are given a bare file: drop or qa if it is JSON with their keys near its top, and else nli."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return "nli"
    top = "".join(itertools.islice(Lines(path), 50))
    return next(
        (
            kind
            for kind, keys in _KEYS_OF_KINDS.items()
            if re.search(rf'(?<!\\)"({keys})"\s*:', top)
        ),
        "nli",
    )


def task_for_file(path: Path, settings: Document) -> Task:
    """How to read a bare file: a task's `settings`, with the kind found if it is not given."""
    return validate(
        Task, {"kind": settings.get("kind") or kind_of_file(path)} | settings, str(path)
    )
