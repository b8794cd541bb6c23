"""Steps of several LoRA learners on one frozen encoder, which share its matrix products.

A few-shot batch has too few tokens to multiply at full speed: reading a matrix then takes as long
as using it. The result is that of taking the steps one by one, up to rounding.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from metalearn.engine.learner import Learner
from metalearn.engine.memory import MOST_SHARED_TOKENS, MOST_SIDE_BY_SIDE
from metalearn.model.kernels.joint import JointEncoder, TaskPass


@dataclass(frozen=True, eq=False)
class Fit:
    """A call of `Learner.fit`."""

    learner: Learner
    examples: np.ndarray
    lr: float
    position: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return int(self.learner.corpus.lengths[self.examples].sum())

    def run(self) -> None:
        self.learner.fit(self.examples, self.lr, *self.position)


def worth_sharing[T](
    tokens: Mapping[T, int], device: torch.device, most_tasks: int, most_tokens: float = math.inf
) -> Iterator[list[T]]:
    """Cut tasks into the groups that gain from one pass, given the tokens in each one's batch."""
    most_tasks = min(most_tasks, MOST_SIDE_BY_SIDE)
    most_tokens = min(most_tokens, MOST_SHARED_TOKENS[device.type])
    group: list[T] = []
    for task in tokens:
        too_long = sum(tokens[one] for one in [*group, task]) > most_tokens
        if group and (too_long or len(group) == most_tasks):
            yield group
            group = []
        group.append(task)
    if group:
        yield group


class SideBySide:
    """Takes a step for each of several learners, whose frozen weights are the same."""

    def __init__(self, learners: Sequence[Learner]) -> None:
        self.learners = list(learners)

    @classmethod
    def with_twins(cls, learner: Learner, tasks: int) -> Self:
        """`learner`, and twins of it for as many of `tasks` as can run side by side."""
        count = min(tasks, MOST_SIDE_BY_SIDE) if learner.can_run_side_by_side else 1
        return cls([learner, *(learner.twin() for _ in range(count - 1))])

    def fit(self, fits: Sequence[Fit]) -> None:
        """Each learner may have one of `fits`."""
        first, tokens = self.learners[0], {fit: fit.tokens for fit in fits}
        device = first.mesh.world.device
        for group in worth_sharing(tokens, device, len(fits), first.most_tokens_kept):
            if len(group) > 1:
                self._fit_together(group)
            else:
                group[0].run()

    def _fit_together(self, fits: list[Fit]) -> None:
        passes = [self._task_pass(fit) for fit in fits]
        varlen = self.learners[0].engine.network.backbone.kernels == "varlen"
        losses = []
        for fit, one, states in zip(fits, passes, self._encoder(passes, varlen), strict=True):
            resume = functools.partial(self._resume, one, states)
            fit.learner.engine.network.backbone.run_ahead[one.batch] = resume
            losses.append(fit.learner.loss(fit.examples, len(fit.examples), *fit.position))
        # A learner's weights have no part in the others' losses, so the sum keeps them apart.
        engines = [fit.learner.unsharded for fit in fits]
        scaled = [one.scaler.scaled(loss) for one, loss in zip(engines, losses, strict=True)]
        weights = [weight for engine in engines for weight in engine.parameters.values()]
        gradients = iter(torch.autograd.grad(scaled, weights, materialize_grads=True))
        for fit, engine in zip(fits, engines, strict=True):
            own = {name: next(gradients) for name in engine.parameters}
            engine.step_on(own, fit.lr, fit.learner.kind_of(fit.examples[0]).head_name)

    def _task_pass(self, fit: Fit) -> TaskPass:
        learner = fit.learner
        batch, head = learner.next_batch(fit.examples), learner.kind_of(fit.examples[0]).head_name
        learner.seed_dropout(*fit.position)
        first_only = learner.engine.network.reads_first_tokens(head)
        random_state = learner.dropout_generator.get_state()
        return TaskPass(self.learners.index(learner), batch, first_only, random_state)

    def _resume(self, finished: TaskPass, states: Tensor) -> Tensor:
        """The head's dropout goes on from where the encoder's ended."""
        self.learners[0].dropout_generator.set_state(finished.random_state)
        return states

    @functools.cached_property
    def _encoder(self) -> JointEncoder:
        encoders = [learner.engine.network.hf_model.base_model for learner in self.learners]
        return JointEncoder(encoders, self.learners[0].dropout_generator)
