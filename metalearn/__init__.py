"""Distributed meta-learning for languages with little labelled data."""

import importlib
from typing import TYPE_CHECKING, Any

from metalearn.errors import UserError

if TYPE_CHECKING:
    from metalearn.cluster.api import run
    from metalearn.experiments.predictor import Predictor
    from metalearn.methods import register_method
    from metalearn.tasks import register_task_kind
    from metalearn.tasks.scoring import score

__all__ = ["Predictor", "UserError", "register_method", "register_task_kind", "run", "score"]

_HOMES = {
    "Predictor": "metalearn.experiments.predictor",
    "score": "metalearn.tasks.scoring",
    "run": "metalearn.cluster.api",
    "register_method": "metalearn.methods",
    "register_task_kind": "metalearn.tasks",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `import metalearn` loads no torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'metalearn' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
