"""Ordinary training, the paper's "non-episodic": shuffled batches from all the tasks together."""

import math
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from metalearn.config.settings import StageSettings
from metalearn.data.sampling import Purpose
from metalearn.engine.base import Flat
from metalearn.engine.learner import Learner
from metalearn.engine.method import Method


class SupervisedSettings(StageSettings):
    batch_size: PositiveInt = 32
    """Examples in a step, over all ranks."""
    schedule: Literal["constant", "linear"] = "linear"
    """Whether the rate stays, or falls to 0 over the stage."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm. 0 turns clipping off."""


class Supervised(Method[SupervisedSettings]):
    Settings = SupervisedSettings

    def __init__(self, settings: SupervisedSettings, learner: Learner) -> None:
        super().__init__(settings, learner)
        self._moments = self.engine.new_moments()
        self._epoch, self._order = -1, np.empty(0, int)

    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.learner.corpus) / self.settings.batch_size)

    def shared_state(self) -> dict[str, Flat]:
        return self._moments.named("adam")

    def step(self, step: int) -> None:
        self.engine.use_moments(self._moments, steps_taken=step)
        self.learner.fit(self.batch(step), self.lr(step), step)

    def batch(self, step: int) -> np.ndarray:
        """Every example comes once in an epoch, so an epoch's last batch may be short."""
        epoch, index = divmod(step, self.steps_per_epoch())
        if epoch != self._epoch:
            random = self.learner.random(Purpose.EXAMPLES, epoch)
            self._epoch, self._order = epoch, random.permutation(len(self.learner.corpus))
        size = self.settings.batch_size
        return self._order[index * size : (index + 1) * size]
