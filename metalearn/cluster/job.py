"""What a set of ranks is asked to do."""

from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

from pydantic import Field

from metalearn.config.settings import Runtime
from metalearn.engine.signals import StopRequest
from metalearn.methods import METHODS
from metalearn.out_of_memory import explaining_memory
from metalearn.records import Record
from metalearn.runs.execute import Work, execute, memory_of_training
from metalearn.tasks import KINDS
from metalearn.tracking.runs import tracked_stage
lazy from metalearn.engine.selftest import check_collectives
lazy from metalearn.engine.world import World
lazy from metalearn.runs.bench import time_scoring, time_training

Action = Literal["run", "time steps", "time scoring", "check"]


class Job(Record):
    """Work for some ranks. It reaches other processes as JSON."""

    runtime: Runtime
    work: list[Work] = []
    action: Action = "run"
    group: str | None = None
    """The grid or experiment that the stages are filed under in W&B."""
    methods: dict[str, str] = Field(default_factory=METHODS.copy)
    kinds: dict[str, str] = Field(default_factory=KINDS.copy)
    """The registered methods and task kinds, which a new process would not know."""

    def perform(self, world: World, stop: StopRequest) -> dict[str, Any]:
        """Called on every rank. Returns the findings, if the action has any."""
        METHODS.update(self.methods)
        KINDS.update(self.kinds)
        with world.explaining_lost_ranks(), explaining_memory(f"rank {world.rank}"):
            if self.action == "check":
                return check_collectives(world)
            if self.action != "run":
                timer = time_scoring if self.action == "time scoring" else time_training
                stage = self.work[0].stage
                assert stage
                with memory_of_training(stage, self.runtime, world):
                    return timer(stage, self.runtime, world, stop)
            for work in self.work:
                tracked = partial(tracked_stage, work, self.runtime, self.group)
                execute(work, self.runtime, world, stop, tracked if world.leads else nullcontext)
        return {}
