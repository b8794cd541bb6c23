"""Reptile: train on each task of a queue for a few steps, then move towards where they ended.

theta <- theta + beta * mean_i(theta_i - theta)        (Eq. 3)
"""

import itertools
import math
from typing import Any, Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt, model_validator

from metalearn.config.settings import Fraction
from metalearn.data.sampling import Purpose, draw_rounds
from metalearn.methods.episodic import Episodic, EpisodicSettings
lazy from metalearn.engine.learner import Learner
lazy from metalearn.engine.optimizer import Flat, State
lazy from metalearn.engine.side_by_side import Fit, SideBySide

_LATE_FALL = 0.3
_SERIAL_DEFAULTS = {
    "outer_lr": 1.0,
    "outer_schedule": "linear",
    "outer_momentum": 0.0,
    "adam_state": "keep",
}
# `serial` once meant the consecutive order, whose stages keep their names.
_UPDATE_IN_NAMES = {"parallel": "parallel", "serial": "interleaved", "consecutive": "serial"}


class ReptileSettings(EpisodicSettings):
    """What `method: reptile` takes."""

    schedule: Literal["constant", "linear"] = "constant"
    """Whether the inner rate stays, or falls to 0 over the stage. `outer_schedule` falls anyway."""
    inner_steps: PositiveInt = 3
    """AdamW steps on each task."""
    queue: PositiveInt = 4
    """Tasks in an outer step, whatever the number of ranks."""
    update: Literal["parallel", "serial", "consecutive"] = "parallel"
    """parallel starts every task from the same weights (Eq. 3). serial, the authors' code, trains
    one model on the tasks in turn, a step at a time. consecutive is serial, with the same defaults,
    but finishes each task before the next."""
    outer_lr: PositiveFloat = 1.2
    """The outer step, beta. For serial, the default is 1."""
    outer_schedule: Literal["constant", "linear", "late"] = "late"
    """Whether beta stays, falls to 0 over the stage, or does so in its last 30%. For serial, the
    default is linear."""
    outer_momentum: Fraction = 0.5
    """Nesterov momentum on the outer step. For serial, the default is 0."""
    adam_state: Literal["reset", "keep", "variance"] = "variance"
    """Reset Adam for each task, or keep it by queue slot. variance is keep with `adam_beta1=0`. For
    serial, the default is keep, and a reset comes once in an outer step."""

    @model_validator(mode="before")
    @classmethod
    def _dependent_defaults(cls, given: Any) -> Any:
        # These do not average, so a step of 1 is enough.
        if given.get("update") in ("serial", "consecutive"):
            given = _SERIAL_DEFAULTS | given
        if given.get("adam_state", "variance") == "variance":
            given = {"adam_beta1": 0.0} | given
        return given

    def identity(self) -> dict[str, Any]:
        """`variance` differs from `keep` only in its default for `adam_beta1`."""
        adam_state = "reset" if self.adam_state == "reset" else "keep"
        update = _UPDATE_IN_NAMES[self.update]
        return super().identity() | {"adam_state": adam_state, "update": update}

    @property
    def optimiser_copies(self) -> int:
        if self.adam_state == "reset":
            adam_states = 0
        else:
            adam_states = self.queue if self.update == "parallel" else 1
        return self.adam_moments * adam_states + bool(self.outer_momentum)


class Reptile(Episodic[ReptileSettings]):
    """Each task group runs its slots of the queue, and the groups add up their deltas."""

    Settings = ReptileSettings

    def __init__(self, settings: ReptileSettings, learner: Learner) -> None:
        super().__init__(settings, learner)
        self._theta: Flat = []
        self._delta = learner.zeros()
        self._velocity = learner.zeros() if settings.outer_momentum else None
        parallel, my_slots = settings.update == "parallel", learner.my_fixed_slots(settings.queue)
        self._side_by_side = SideBySide.with_twins(learner, len(my_slots) if parallel else 1)
        self._moments_per_slot = settings.adam_state != "reset" and parallel
        owners = my_slots if self._moments_per_slot else range(len(self._side_by_side.learners))
        self._moments = {owner: learner.new_moments() for owner in owners}

    @classmethod
    def runs_tasks_in_parallel(cls, settings: ReptileSettings) -> bool:
        return settings.update == "parallel"

    def steps_per_epoch(self) -> int:
        episodes = self.episodes_per_epoch(self.settings.inner_steps * self.settings.shot)
        return math.ceil(episodes / self.settings.queue)

    def shared_state(self) -> State:
        return {"velocity": self._velocity} if self._velocity else {}

    def own_state(self) -> State:
        kept = self._moments if self.settings.adam_state != "reset" else {}
        return {
            name: value
            for slot, moments in kept.items()
            for name, value in moments.named(f"adam{slot}").items()
        }

    def step(self, step: int) -> None:
        queue = self.draw_tasks(step, self.settings.queue)
        batches = [self.inner_batches(task, step, slot) for slot, task in enumerate(queue)]
        # Taken only now, because a checkpoint is loaded after the method is made.
        self._theta = self._theta or self.learner.copy_weights()
        slots = list(self._moments) if self._moments_per_slot else self.learner.my_slots(batches)
        if self.settings.update == "parallel":
            for together in itertools.batched(
                slots, len(self._side_by_side.learners), strict=False
            ):
                self._train_from_theta(together, batches, step)
        else:
            self._train_in_turn(slots, batches, step)
        self.learner.sum_over_groups(self._delta)
        self._outer_update(step)

    def _train_from_theta(
        self, slots: tuple[int, ...], batches: list[np.ndarray], step: int
    ) -> None:
        """Each slot's task trains weights of its own. Only with LoRA are there several at once."""
        learners = dict(zip(slots, self._side_by_side.learners, strict=False))
        for place, (slot, learner) in enumerate(learners.items()):
            self._choose_adam_state(learner, slot if self._moments_per_slot else place)
            if learner is not self.learner:
                for weights, theta in learner.changing(self._theta):
                    weights.copy_(theta)
        for inner in range(self.settings.inner_steps):
            self._side_by_side.fit(
                [
                    Fit(learner, batches[slot][inner], self.lr(step), (step, slot, inner))
                    for slot, learner in learners.items()
                ]
            )
        for learner in learners.values():
            self._return_to_theta(learner, weight=1 / self.settings.queue)

    def _train_in_turn(self, slots: list[int], batches: list[np.ndarray], step: int) -> None:
        """All the tasks train one model."""
        for together in [slots] if self.settings.update == "serial" else [[one] for one in slots]:
            self._choose_adam_state(self.learner, 0)
            for inner in range(self.settings.inner_steps):
                for slot in together:
                    self.learner.fit(batches[slot][inner], self.lr(step), step, slot, inner)
        self._return_to_theta(self.learner, weight=1)

    def inner_batches(self, task: str, step: int, slot: int) -> np.ndarray:
        """One row of examples for each inner step."""
        settings, random = self.settings, self.learner.random(Purpose.EXAMPLES, step, slot)
        pools, multiple = self.draw_pools(random, task)
        return np.hstack(
            [
                draw_rounds(random, pool, settings.inner_steps, multiple * settings.shot)
                for pool in pools
            ]
        )

    def _choose_adam_state(self, learner: Learner, owner: int) -> None:
        moments = self._moments[owner]
        if self.settings.adam_state == "reset":
            moments.reset()
        learner.use_moments(moments)

    def _return_to_theta(self, learner: Learner, weight: float) -> None:
        """Add `weight` x (theta_i - theta) to the outer step, and reset the weights to theta."""
        for weights, theta, delta in learner.changing(self._theta, self._delta):
            delta.add_(weights.sub_(theta), alpha=weight)
            weights.copy_(theta)

    def _outer_update(self, step: int) -> None:
        settings = self.settings
        if self._velocity:
            for velocity, delta in zip(self._velocity, self._delta, strict=True):
                velocity.mul_(settings.outer_momentum).add_(delta)
                delta.add_(velocity, alpha=settings.outer_momentum)
        left = 1 - step / self.steps
        shares = {"constant": 1, "linear": left, "late": min(1, left / _LATE_FALL)}
        beta = settings.outer_lr * shares[settings.outer_schedule]
        for weights, theta, delta in self.learner.changing(self._theta, self._delta):
            weights.copy_(theta.add_(delta, alpha=beta))
            delta.zero_()
