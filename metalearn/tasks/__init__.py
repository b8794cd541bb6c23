"""Task kinds. Each owns its reader, features, loss, decoding and metric."""

import itertools
import re
from pathlib import Path

from metalearn.config.documents import Document, validate
from metalearn.config.settings import Task
from metalearn.data.text import Lines
from metalearn.errors import UserError, suggestion
from metalearn.tasks.base import TaskKind
from metalearn.tasks.nli import NLI
from metalearn.tasks.qa.kind import QA

KINDS: dict[str, TaskKind] = {kind.name: kind for kind in (NLI(), QA())}


def task_kind(name: str) -> TaskKind:
    if name not in KINDS:
        raise UserError(f"unknown task kind '{name}', {suggestion(name, KINDS)}")
    return KINDS[name]


def kind_of_file(path: Path) -> str:
    """For commands that are given a bare file: qa if it is JSON with QA's keys near its top, and else nli."""
    if path.suffix.lower() in (".parquet", ".pq"):
        return "nli"
    top = "".join(itertools.islice(Lines(path), 50))
    return "qa" if re.search(r'(?<!\\)"(paragraphs|qas|answers)"\s*:', top) else "nli"


def task_for_file(path: Path, settings: Document) -> Task:
    """How to read a bare file: a task's `settings`, with the kind found if it is not given."""
    return validate(Task, {"kind": settings.get("kind") or kind_of_file(path)} | settings, str(path))
