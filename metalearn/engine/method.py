"""What the loop asks of a method."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from metalearn.config.settings import Runtime, StageSettings
from metalearn.engine.task_source import TaskSource
from metalearn.errors import UserError
from metalearn.model.description import Head
from metalearn.tasks.base import TaskKind
lazy from metalearn.engine.learner import Learner
lazy from metalearn.engine.optimizer import State
lazy from metalearn.engine.scoring import Scorer
lazy from metalearn.model.network import Weights

ClassSizes = Mapping[str, Mapping[str, int]]
"""For each training task, the number of examples of each label."""


class Method[S: StageSettings](ABC):
    """How batches become an update.

    A subclass names its `Settings`, and writes `steps_per_epoch` and `step`. It works through
    `self.learner`. For its result to be the same on every layout and after a resume, it must take
    all randomness from `learner.random`, and return what it keeps between steps from
    `shared_state` or `own_state`. The `check_` methods run before anything starts.
    """

    Settings: ClassVar[type[StageSettings]]
    learns_prototypes: ClassVar[bool] = False
    """Whether it classifies by distance, so that the head must have no dropout."""
    reads_texts: ClassVar[bool] = False
    """Whether it uses `learner.texts`."""
    only_head: ClassVar[Head | None] = None
    """What it trains in place of its tasks' heads. With no dev score, its last step is kept."""

    def __init__(self, settings: S, learner: Learner) -> None:
        self.settings, self.learner, self.engine = settings, learner, learner.engine
        per_epoch = self.steps_per_epoch()
        if settings.steps is not None:
            self.steps = settings.steps
        else:
            self.steps = max(math.ceil((settings.epochs or 0) * per_epoch), settings.min_steps)
        self._average = (
            [flat.detach().clone() for flat in self.engine.weights] if settings.ema_decay else None
        )

    @classmethod
    def runs_tasks_in_parallel(cls, settings: S) -> bool:
        """Whether each task group runs tasks of its own. If not, all ranks share every batch."""
        return False

    @classmethod
    def task_source(cls, settings: S) -> TaskSource | None:
        """What makes `learner.made_tasks`, if anything does."""
        return None

    @classmethod
    def check_kinds(cls, settings: S, kinds: Mapping[str, TaskKind]) -> None:
        """Raise a UserError if the method cannot train on tasks of these kinds."""

    @classmethod
    def check_layout(cls, settings: S, runtime: Runtime) -> None:
        """Raise a UserError if the method cannot run on this layout, or with these kernels."""
        parallel = runtime.parallel
        shards = parallel.shards if cls.runs_tasks_in_parallel(settings) else parallel.ranks
        if runtime.kernels == "graphs" and shards > 1:
            raise UserError(
                f"kernels={runtime.kernels} cannot run under ZeRO, "
                f"which {settings.method} needs on these ranks"
            )

    @classmethod
    def check_sizes(cls, settings: S, sizes: ClassSizes) -> None:
        """Raise a UserError if the data cannot fill the method's batches."""

    @abstractmethod
    def steps_per_epoch(self) -> int: ...

    @abstractmethod
    def step(self, step: int) -> None:
        """Take the step with this number, counted from 0."""

    def look_ahead(self, step: int) -> None:
        """Optionally pass the first batch of `step` to `learner.expect`, to prefetch it.

        A method with many passes in a step gains little from this.
        """

    def take_step(self, step: int) -> dict[str, float]:
        """Take a step, and return its losses and its counts of pairs and tokens.

        Reading those is the only point at which the host waits for the device.
        """
        self.step(step)
        return self.finish_step(step)

    def finish_step(self, step: int) -> dict[str, float]:
        """The part of `take_step` that comes after `step`."""
        if self._average:
            decay = self.settings.ema_decay
            # Bias correction, as in Adam: the starting weights get no part in the average.
            share = (1 - decay) / (1 - decay ** (step + 1))
            for average, weights in zip(self._average, self.engine.weights, strict=True):
                average.lerp_(weights.detach(), share)
        if step + 1 < self.steps:
            self.look_ahead(step + 1)
        return self.learner.take_totals()

    def weights_state(self) -> State:
        average: State = {"average": self._average} if self._average else {}
        return {"weights": self.engine.weights, **average}

    def shared_state(self) -> State:
        """What a checkpoint needs besides the weights, where all task groups hold the same."""
        return {}

    def own_state(self) -> State:
        """What a checkpoint needs besides the weights, where only this task group holds it."""
        return {}

    def model(self, scorer: Scorer) -> Weights:
        """The weights to score and export at this point."""
        return self.engine.model(self._average)

    def lr(self, step: int) -> float:
        peak, rising = self.settings.lr, math.ceil(self.settings.warmup * self.steps)
        assert peak is not None, "the settings have been through for_width"
        if step < rising:
            return peak * (step + 1) / (rising + 1)
        falling = (self.steps - step) / (self.steps - rising)
        return peak * (falling if self.settings.schedule == "linear" else 1.0)
