"""What a set of ranks is asked to do."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from metalearn.config.settings import Runtime, Settings
from metalearn.experiments.folders import to_run
from metalearn.experiments.stage import Stage
from metalearn.methods import METHODS

if TYPE_CHECKING:
    from metalearn.engine.world import World

Action = Literal["run", "time steps", "time scoring"]


class Job(Settings):
    runtime: Runtime
    stages: list[Stage]
    action: Action = "run"
    methods: dict[str, str] = Field(default_factory=METHODS.copy)
    """The registered methods, which a new process would not know."""

    def unfinished(self) -> "Job":
        """This job without the stages that have run."""
        left = to_run(self.runtime.out, {stage.name: stage.parent for stage in self.stages})
        stages = [stage for stage in self.stages if stage.name in left or self.action != "run"]
        return self.model_copy(update={"stages": stages})

    def perform(self, world: "World") -> dict[str, Any]:
        """Called on every rank. Returns the measurements, if any were asked for."""
        from metalearn.engine.signals import stop_requests
        from metalearn.experiments.bench import measure
        from metalearn.experiments.execute import execute

        METHODS.update(self.methods)
        if self.action != "run":
            return measure(self.stages[0], self.runtime, world, scoring=self.action == "time scoring")
        with stop_requests() as stop:
            for stage in self.stages:
                execute(stage, self.runtime, world, stop)
        return {}
