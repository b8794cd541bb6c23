"""Running an experiment here, whoever starts the ranks."""

import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from metalearn.cluster.job import Action, Job
from metalearn.cluster.local import run_on_local_ranks
from metalearn.config.experiment import load_experiment
from metalearn.config.settings import Experiment
from metalearn.engine.world import check_gpus, joined_world
from metalearn.experiments.folders import StageFolder
from metalearn.experiments.prepare import Preparer
from metalearn.experiments.recipe import recipes


def run(config: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Run what is left of an experiment, and return `{"stages": [each stage's result]}`.

    `config` is a file, a built-in name or the settings themselves. `overrides` takes dotted names.
    """
    experiment = load_experiment(config, overrides)
    job, _ = launch(experiment, "settings" if isinstance(config, Mapping) else str(config))
    return {"stages": [StageFolder(experiment.out, stage.name).result() for stage in job.stages]}


def launch(experiment: Experiment, origin: str, action: Action = "run") -> tuple[Job, dict[str, Any]]:
    under_torchrun = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun else experiment.parallel.ranks
    check_gpus(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun else ranks)
    runtime, wanted = experiment.runtime().with_ranks(ranks), recipes(experiment, origin)

    def prepare() -> tuple[Job, Job]:
        job = Job(runtime=runtime, stages=list(map(Preparer(runtime).stage, wanted)), action=action)
        return job, job.unfinished()

    with redirect_stdout(sys.stderr):  # DeepSpeed prints
        if under_torchrun or ranks == 1:
            with joined_world() as world:
                job, left = world.on_leader(prepare)
                return job, left.perform(world) if left.stages else {}
        job, left = prepare()
        return job, run_on_local_ranks(left) if left.stages else {}
