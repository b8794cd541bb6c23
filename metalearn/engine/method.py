"""What the loop asks of a method."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

from metalearn.config.settings import StageSettings
from metalearn.engine.base import Flat
from metalearn.engine.learner import Learner
from metalearn.engine.scoring import Scorer
from metalearn.errors import UserError
from metalearn.model.network import Weights

S = TypeVar("S", bound=StageSettings)
ClassSizes = Mapping[str, Mapping[str, int]]
"""For each training task, the number of examples of each label."""


class Method(ABC, Generic[S]):
    """How batches become an update. All that it draws must come from `learner.random`."""

    Settings: ClassVar[type[StageSettings]]

    def __init__(self, settings: S, learner: Learner) -> None:
        self.settings, self.learner, self.engine = settings, learner, learner.engine
        per_epoch = self.steps_per_epoch()
        self.steps = settings.steps if settings.steps is not None else math.ceil((settings.epochs or 0) * per_epoch)

    @classmethod
    def deals_tasks(cls, settings: S) -> bool:
        """Whether task groups work apart. If not, all ranks share every batch."""
        return False

    @classmethod
    def check(cls, settings: S, sizes: ClassSizes) -> None:
        """Raise a UserError, before anything starts, if the data cannot fill the method's batches."""

    @abstractmethod
    def steps_per_epoch(self) -> int: ...

    @abstractmethod
    def step(self, step: int) -> None:
        """Take the step with this number, counted from 0."""

    def shared_state(self) -> dict[str, Flat]:
        """What a checkpoint needs besides the weights, where all task groups hold the same."""
        return {}

    def own_state(self) -> dict[str, Flat]:
        """The same, where this task group alone holds it."""
        return {}

    def model(self, scorer: Scorer) -> Weights:
        """The weights to score and export at this point."""
        return self.engine.gather(self.engine.weights)

    def lr(self, step: int) -> float:
        rising = math.ceil(self.settings.warmup * self.steps)
        if step < rising:
            return self.settings.lr * (step + 1) / (rising + 1)
        falling = (self.steps - step) / (self.steps - rising)
        return self.settings.lr * (falling if self.settings.schedule == "linear" else 1.0)


def require_examples(sizes: ClassSizes, tasks: Sequence[str], per_class: int, way: int | None) -> None:
    for task in tasks:
        if way is not None and way > len(sizes[task]):
            raise UserError(f"way is {way}, but {task} has {len(sizes[task])} labels")
        for label, count in sizes[task].items():
            if count < per_class:
                raise UserError(f"{task} has {count} training examples of {label}, and an episode needs {per_class}")
