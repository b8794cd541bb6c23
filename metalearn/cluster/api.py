"""Running one experiment: here, whoever starts the ranks, or through SLURM."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from metalearn.cluster.job import Action, Job
from metalearn.cluster.launch import Launch
from metalearn.cluster.machine import jobs_at_once
from metalearn.cluster.pool import run_on_local_ranks
from metalearn.cluster.status import Status, cancel, survey
from metalearn.config.experiment import load_experiment
from metalearn.config.grid import Grid
from metalearn.config.profile import Profile, load_profile, site_settings
from metalearn.config.settings import Experiment
from metalearn.engine.signals import stop_requests
from metalearn.engine.world import joined_world
from metalearn.errors import Interrupted, UserError
from metalearn.runs.folders import StageFolder
from metalearn.runs.prepare import Preparer
from metalearn.tracking.runs import in_sweep, tracked_trial
from metalearn.training.recipe import recipes, warn_of_idle_settings

Config = str | Path | Mapping[str, Any]
_SECONDS_BETWEEN_SQUEUES = 15


def run(
    config: Config,
    overrides: Mapping[str, Any] | None = None,
    cluster: str | Path | None = None,
    wait: bool = False,
) -> dict[str, Any]:
    """Run what is left of an experiment, and return `{"stages": [each stage's result]}`.

    `config` is a file, a built-in name or the settings themselves. `overrides` takes dotted names. With the
    profile of a `cluster`, the stages are submitted, and the call returns at once unless it is to `wait`.
    """
    name = "experiment" if isinstance(config, Mapping) else Path(config).stem
    profile = load_profile(cluster)
    experiment = load_experiment(config, overrides, site_settings(profile))
    if not in_sweep() or os.environ.get("RANK", "0") != "0":
        return _submit(name, experiment, profile, wait) if profile else run_here(experiment, name)
    # A trial is one W&B run, kept by this process, so the stages open none of their own.
    stages = list(map(Preparer(experiment).stage, recipes(experiment, name)))
    untracked = experiment.model_copy(
        update={"wandb": experiment.wandb.model_copy(update={"mode": "disabled"})}
    )
    with tracked_trial(stages, experiment):
        return (
            _submit(f"{name}-{stages[-1].name}", untracked, profile, True)
            if profile
            else run_here(untracked, name)
        )


def run_here(experiment: Experiment, name: str) -> dict[str, Any]:
    job, _ = perform(experiment, name)
    return {"stages": [StageFolder(experiment.out, stage.name).result() for stage in job.stages]}


def perform(
    experiment: Experiment, name: str, action: Action = "run"
) -> tuple[Job, dict[str, Any]]:
    under_torchrun = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun else experiment.parallel.ranks
    jobs_at_once(1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun else ranks)
    runtime, wanted = experiment.runtime().with_ranks(ranks), recipes(experiment, name)
    warn_of_idle_settings([experiment])

    def prepare() -> tuple[Job, Job]:
        job = Job(
            runtime=runtime,
            stages=list(map(Preparer(runtime).stage, wanted)),
            action=action,
            group=name,
        )
        return job, job.unfinished()

    with redirect_stdout(sys.stderr):  # DeepSpeed prints
        if under_torchrun or ranks == 1:
            with joined_world(runtime.parallel.timeout_minutes) as world:
                job, left = world.on_leader(prepare)
                with stop_requests() as stop:
                    return job, left.perform(world, stop) if left.stages else {}
        job, left = prepare()
        return job, run_on_local_ranks(left) if left.stages else {}


def _submit(name: str, experiment: Experiment, profile: Profile, wait: bool) -> dict[str, Any]:
    launch = Launch(Grid(name, experiment.model_dump(mode="json"), Path.cwd(), {}, None), profile)
    launch.go()
    out, parents = experiment.out, launch.plan.parents
    statuses = _wait(out, parents, launch.to_run) if wait else survey(out, parents)
    folders = {stage: StageFolder(out, stage) for stage in parents}
    return {
        "stages": [
            folder.result() | {"state": "done"}
            if folder.done
            else {
                "name": stage,
                "dir": str(folder.path),
                "scores": {},
                "state": statuses[stage].state,
            }
            for stage, folder in folders.items()
        ]
    }


def _wait(out: Path, parents: dict[str, str | None], ours: list[str]) -> dict[str, Status]:
    """Block until the stages have ended. A signal cancels those that this launch submitted."""
    with stop_requests() as stop:
        statuses = survey(out, parents)
        while any(status.live for status in statuses.values()):
            for _ in range(10 * _SECONDS_BETWEEN_SQUEUES):
                if stop or StageFolder(out, list(parents)[-1]).done:
                    break
                time.sleep(0.1)
            if stop:
                cancel({name: statuses[name] for name in ours})
                raise Interrupted("The jobs were cancelled")
            statuses = survey(out, parents)
    for name, status in statuses.items():
        if status.state != "done":
            raise UserError(f"{name} {status.state}: {status.detail}".removesuffix(": "))
    return statuses
