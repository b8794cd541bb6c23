"""What a set of ranks is asked to do."""

from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

from pydantic import Field

from metalearn.config.settings import Runtime, Settings
from metalearn.engine.signals import StopRequest
from metalearn.methods import METHODS
from metalearn.runs.folders import StageFolder, to_run
from metalearn.tasks import KINDS
from metalearn.tracking.runs import tracked_stage
from metalearn.training.stage import Stage
lazy from metalearn.engine.selftest import check_collectives
lazy from metalearn.engine.world import World
lazy from metalearn.runs.execute import execute
lazy from metalearn.training.bench import time_scoring, time_training

Action = Literal["run", "time steps", "time scoring", "check"]


class Job(Settings):
    runtime: Runtime
    stages: list[Stage] = []
    action: Action = "run"
    group: str | None = None
    """The grid or experiment that the stages are filed under in W&B."""
    methods: dict[str, str] = Field(default_factory=METHODS.copy)
    kinds: dict[str, str] = Field(default_factory=KINDS.copy)
    """The registered methods and task kinds, which a new process would not know."""

    def unfinished(self) -> Job:
        """This job without the stages that have run."""
        for stage in self.stages:
            StageFolder(self.runtime.out, stage.name).tidy_after_a_kill()
        left = to_run(self.runtime.out, {stage.name: stage.parent for stage in self.stages})
        stages = [stage for stage in self.stages if stage.name in left or self.action != "run"]
        return self.model_copy(update={"stages": stages})

    def perform(self, world: World, stop: StopRequest) -> dict[str, Any]:
        """Called on every rank. Returns the findings, if any were asked for."""
        with world.explaining_lost_ranks():
            return self._perform(world, stop)

    def _perform(self, world: World, stop: StopRequest) -> dict[str, Any]:
        METHODS.update(self.methods)
        KINDS.update(self.kinds)
        if self.action == "check":
            return check_collectives(world)
        if self.action != "run":
            timer = time_scoring if self.action == "time scoring" else time_training
            return timer(self.stages[0], self.runtime, world, stop)
        for stage in self.stages:
            tracked = partial(tracked_stage, stage, self.runtime, self.group)
            execute(stage, self.runtime, world, stop, tracked if world.leads else nullcontext)
        return {}
