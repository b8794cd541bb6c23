"""Task kinds. Each owns its reader, labels, loss, decoding and metric."""

from metalearn.errors import UserError, suggestion
from metalearn.tasks.base import TaskKind
from metalearn.tasks.nli import NLI

KINDS: dict[str, TaskKind] = {"nli": NLI()}


def task_kind(name: str) -> TaskKind:
    if name not in KINDS:
        raise UserError(f"unknown task kind '{name}', {suggestion(name, KINDS)}")
    return KINDS[name]
