"""Ordinary training, the paper's "non-episodic": shuffled batches from all the tasks together."""

import math

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt

from metalearn.config.settings import StageSettings
from metalearn.data.corpus import Corpus
from metalearn.data.sampling import Purpose
from metalearn.engine.method import Method
lazy from metalearn.engine.learner import Learner
lazy from metalearn.engine.optimizer import State
lazy from metalearn.engine.side_by_side import Fit


class SupervisedSettings(StageSettings):
    """What `method: supervised` takes."""

    batch_size: PositiveInt = 32
    """Examples in a step, over all ranks."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm. 0 turns clipping off."""


class Supervised(Method[SupervisedSettings]):
    """Takes one step on each batch."""

    Settings = SupervisedSettings

    def __init__(self, settings: SupervisedSettings, learner: Learner) -> None:
        corpus, kinds = learner.corpus, learner.kinds
        sorts = np.array([f"{kinds[task].name} {kinds[task].head_name}" for task in corpus.names])
        examples = self.examples_in_an_epoch(settings, corpus)
        self._pools = [examples[(sorts == one)[corpus.tasks[examples]]] for one in np.unique(sorts)]
        self._epoch, self._batches = -1, list[np.ndarray]()
        super().__init__(settings, learner)
        self._moments = learner.new_moments()

    @classmethod
    def examples_in_an_epoch(cls, settings: SupervisedSettings, corpus: Corpus) -> np.ndarray:
        return np.arange(len(corpus))

    def steps_per_epoch(self) -> int:
        return sum(math.ceil(len(pool) / self.settings.batch_size) for pool in self._pools)

    def shared_state(self) -> State:
        return self._moments.named("adam")

    def step(self, step: int) -> None:
        self.fit_of(step).run()

    def fit_of(self, step: int) -> Fit:
        return Fit(self.learner, self.batch(step), self.lr(step), (step,))

    def look_ahead(self, step: int) -> None:
        self.learner.expect(self.learner.micro_batches(self.batch(step))[0])

    def batch(self, step: int) -> np.ndarray:
        """The examples of a step. Their tasks share a kind and a head."""
        epoch, index = divmod(step, self.steps_per_epoch())
        if epoch != self._epoch:
            random, size = self.learner.random(Purpose.EXAMPLES, epoch), self.settings.batch_size
            orders = [random.permutation(pool) for pool in self._pools]
            batches = [
                order[start : start + size]
                for order in orders
                for start in range(0, len(order), size)
            ]
            if len(orders) > 1:
                batches = [batches[place] for place in random.permutation(len(batches))]
            self._epoch, self._batches = epoch, batches
        return self._batches[index]
