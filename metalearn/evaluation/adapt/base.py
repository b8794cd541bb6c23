"""What every way to adapt provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from metalearn.config.settings import Evaluate, ModelSettings
from metalearn.evaluation.records import Predictions
from metalearn.tasks.base import TaskKind
lazy from metalearn.evaluation.request import TaskRequest
lazy from metalearn.evaluation.subject import Subject


@dataclass(frozen=True)
class Outcome:
    """What one evaluation predicted."""

    name: str
    predictions: dict[str, Predictions]
    """By split."""
    save_model: Callable[[Path], None] | None = None
    """Writes the adapted model into a folder, if it is to be kept."""


class Adaptation(ABC):
    """Turns a model and a few labelled rows into predictions for a task's dev and test rows."""

    trains: ClassVar[bool] = False
    """Whether each evaluation costs a training run, so that many are worth several jobs."""

    def check_kind(self, task: str, kind: TaskKind) -> None:
        """Raise a UserError if it cannot adapt to a task of this kind."""

    def settings(self, asked: Evaluate, common: ModelSettings) -> dict[str, Any]:
        """Its own settings, checked. They become part of each evaluation's name."""
        return {}

    @abstractmethod
    def run(
        self, subject: Subject, request: TaskRequest, supports: Mapping[str, list[int]]
    ) -> Iterator[Outcome]:
        """Make the evaluations named in `supports`, each from its training rows.

        It is called on every rank, and each outcome must come from exactly one of them.
        """
