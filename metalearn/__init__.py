"""Distributed meta-learning for languages with little labelled data."""

from metalearn.errors import UserError
lazy from metalearn.api import grid, results, run
lazy from metalearn.evaluation.predictor import Predictor
lazy from metalearn.fitting.fit import fit
lazy from metalearn.methods import register_method
lazy from metalearn.model.merge import merge
lazy from metalearn.tasks import register_task_kind
lazy from metalearn.tasks.scoring import score

__all__ = [
    "Predictor",
    "UserError",
    "fit",
    "grid",
    "merge",
    "register_method",
    "register_task_kind",
    "results",
    "run",
    "score",
]
