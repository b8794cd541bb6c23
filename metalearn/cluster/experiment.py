"""Running one experiment: on this machine, whoever starts the ranks, or through SLURM."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metalearn.cluster.claims import cancel_launch
from metalearn.cluster.gather import gather
from metalearn.cluster.job import Action, Job
from metalearn.cluster.launch import Launch
from metalearn.cluster.machine import jobs_at_once
from metalearn.cluster.pool import run_on_local_ranks
from metalearn.cluster.scheduler import Unanswered
from metalearn.cluster.status import Status, survey
from metalearn.config.cells import Cell
from metalearn.config.grid import Grid
from metalearn.config.profile import Profile
from metalearn.config.settings import Experiment, Runtime
from metalearn.engine.signals import stop_requests
from metalearn.engine.world import joined_world
from metalearn.errors import Interrupted, UserError
from metalearn.runs.execute import Work
from metalearn.runs.folders import StageFolder, finished_evaluations, model_digest
from metalearn.runs.grid_names import find_record, named
from metalearn.runs.grid_plan import cell_record
from metalearn.runs.job_tree import JobTree
from metalearn.runs.layouts import layout_for_all
from metalearn.runs.locks import launch_lease
from metalearn.runs.manifest import Manifest
from metalearn.runs.plan import Plan, PlannedExperiment
from metalearn.runs.prepare import Preparer
from metalearn.runs.results import model_results
from metalearn.tracking.runs import in_sweep, log_summary, tracked_trial
from metalearn.training.recipe import recipes, warn_of_idle_settings

_SECONDS_BETWEEN_SQUEUES = 15


@dataclass(frozen=True)
class _Before:
    """An experiment's plan, and what was already on disk."""

    planned: PlannedExperiment
    to_train: list[str]
    to_check: list[str]
    digests: dict[str, str | None]
    evaluated: dict[str, set[str]]
    manifest: Manifest | None = None

    @classmethod
    def of(
        cls, plan: Plan, planned: PlannedExperiment, manifest: Manifest | None = None
    ) -> _Before:
        evaluated = {model: finished_evaluations(plan.out, model) for model in plan.wanted}
        jobs = replace(plan.jobs, kept=[planned.last_model])
        to_train = jobs.to_run()
        digests = {model: model_digest(plan.out, model) for model in plan.wanted}
        return cls(planned, to_train, jobs.to_check(to_train), digests, evaluated, manifest)


def run_experiment(
    experiment: Experiment, name: str, profile: Profile | None, wait: bool, file: Path | None = None
) -> dict[str, Any]:
    """Run or submit an experiment, and return the results that `metalearn.run` returns."""
    if not in_sweep() or os.environ.get("RANK", "0") != "0":
        if profile:
            return _submit(experiment, name, profile, wait, file)
        return run_here(experiment, name, file)
    # A trial is one W&B run, kept by this process, so the stages open none of their own.
    plan = Plan(experiment)
    planned = plan.add(experiment, name)
    if not plan.stages:
        raise UserError(f"{name}: a sweep's trial needs a stage to train")
    disabled = experiment.wandb.model_copy(update={"mode": "disabled"})
    untracked = experiment.model_copy(update={"wandb": disabled})
    work = [plan.models[stage].training(plan.wanted[stage]) for stage in plan.stages]
    with tracked_trial(work, experiment):
        if profile:
            return _submit(untracked, f"{name}-{planned.last_model}", profile, wait=True)
        return run_here(untracked, name)


def run_here(experiment: Experiment, name: str, file: Path | None = None) -> dict[str, Any]:
    """Run an experiment on this machine.

    One with `evaluate` is recorded as a grid of one cell, so that it has a report.
    """

    def prepare(runtime: Runtime) -> tuple[_Before, Job]:
        plan, manifest = Plan(runtime), None
        planned = plan.add(experiment, name)
        if experiment.evaluate and not in_sweep():
            cell = cell_record(Cell({"row": name}, [experiment]), [planned])
            manifest = plan.manifest(_record_name(plan.out, name, file), [cell], runtime)
            with launch_lease(plan.out):
                manifest = named(manifest, file)
                manifest.save()
        for stage in plan.stages:
            StageFolder(plan.out, stage).tidy_after_a_kill()
        before, work = _Before.of(plan, planned, manifest), []
        for model, wanted in plan.wanted.items():
            may_train = model in before.to_train or model in before.to_check
            if may_train:
                work.append(plan.models[model].training(wanted, model in before.to_check))
            if may_train or wanted - before.evaluated[model]:
                work.append(plan.models[model].evaluating(wanted))
        runtime = layout_for_all(plan, work, runtime).applied_to(runtime)
        return before, Job(runtime=runtime, work=work, group=name)

    warn_of_idle_settings([experiment])
    before, _ = _on_ranks(experiment, prepare)
    if before.manifest and os.environ.get("RANK", "0") == "0":
        gather(before.manifest)
        planned = before.planned.evaluations
        if any(set(names) - before.evaluated[model] for model, names in planned.items()):
            log_summary(before.manifest)
    return _results(experiment, before, {})


def _record_name(out: Path, name: str, file: Path | None) -> str:
    """The experiment's name, unless its file was launched as a grid with other cells or seeds."""
    record = find_record(out, name, file)
    cells = Manifest.load(out, record).cells if record else []
    is_taken = any(cell.labels != {"row": name} or len(cell.models) > 1 for cell in cells)
    return f"{name}-run" if is_taken else name


def time_stage(experiment: Experiment, action: Action) -> dict[str, Any]:
    """The figures of a benchmark on the experiment's first stage."""

    def prepare(runtime: Runtime) -> tuple[None, Job]:
        runtime = runtime.with_ranks(runtime.parallel.ranks)  # a benchmark chooses no layout
        stage = Preparer(runtime).stage(recipes(experiment, "bench")[0])
        return None, Job(runtime=runtime, work=[Work(model=stage.name, stage=stage)], action=action)

    return _on_ranks(experiment, prepare)[1]


def _on_ranks[T](
    experiment: Experiment, prepare: Callable[[Runtime], tuple[T, Job]]
) -> tuple[T, dict[str, Any]]:
    """Call `prepare` once, and have all ranks perform its job. Also returns the job's findings."""
    under_torchrun = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun else experiment.parallel.ranks
    jobs_at_once(1, int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if under_torchrun else ranks)
    runtime = experiment.runtime()
    if under_torchrun or runtime.parallel.states("ranks"):
        runtime = runtime.with_ranks(ranks)
    with redirect_stdout(sys.stderr):  # DeepSpeed prints
        made = None if under_torchrun else prepare(runtime)  # which may choose more ranks
        if made is None or made[1].runtime.parallel.ranks == 1:
            with joined_world(runtime.parallel.timeout_minutes) as world:
                prepared, job = made or world.on_leader(lambda: prepare(runtime))
                with stop_requests() as stop:
                    return prepared, job.perform(world, stop)
        prepared, job = made
        return prepared, run_on_local_ranks(job) if job.work else {}


def _submit(
    experiment: Experiment, name: str, profile: Profile, wait: bool, file: Path | None = None
) -> dict[str, Any]:
    plan = Plan(experiment)
    before = _Before.of(plan, plan.add(experiment, name))
    name, settings = _record_name(plan.out, name, file), experiment.model_dump(mode="json")
    launch = Launch(Grid(name, settings, Path.cwd(), {}, None, file), profile)
    launch.go()
    statuses = _wait(launch.tree, launch.id) if wait else survey(launch.tree)
    return _results(experiment, before, statuses)


def _wait(jobs: JobTree, launch: str) -> dict[str, Status]:
    """Block until the jobs have ended. A signal cancels those that no other launch waits for."""

    def look() -> dict[str, Status]:
        """The jobs go on without the controller, so no outage is long enough to end the wait."""
        while True:
            try:
                return survey(jobs)
            except Unanswered:
                if stop:
                    raise

    with stop_requests() as stop:
        statuses = look()
        while any(status.live for status in statuses.values()):
            for _ in range(_SECONDS_BETWEEN_SQUEUES):
                time.sleep(1)
                if stop or not jobs.to_run():
                    break
            if stop:
                cancel_launch(jobs, launch)
                raise Interrupted("The jobs were cancelled")
            statuses = look()
    for name, status in statuses.items():
        if status.state != "done":
            raise UserError(f"{name} {status.state}: {status.detail}".removesuffix(": "))
    return statuses


def _results(
    experiment: Experiment, before: _Before, statuses: dict[str, Status]
) -> dict[str, Any]:
    """Collect the results so far. `statuses` describes SLURM jobs, which may still be running."""
    planned = before.planned
    stages, evaluations = [], []
    pending = 0
    for name, wanted in planned.evaluations.items():
        model = model_results(experiment.out, name, wanted)
        is_same = before.digests[name] == model_digest(experiment.out, name)
        about = {
            "dir": str(StageFolder(experiment.out, name).path),
            "reused": name not in before.to_train and is_same,
        }
        if name in statuses:
            about["state"] = statuses[name].state
        pending += len(wanted) - (len(model.evaluations) if model else 0)
        if model is None:
            stages.append({"name": name, "scores": {}, **about})
            continue
        if model.stage:
            scored = [one for one in model.evaluations if one.name in planned.scored[name]]
            stages.append(model.stage.scored_by(scored, experiment.target).stored() | about)
        for one in model.evaluations:
            where = {"stage": model.stage and name, "dir": str(model.folder(one).path)}
            reused = one.name in before.evaluated[name] and is_same
            evaluations.append(one.stored() | where | {"saw": one.saw, "reused": reused})
    return {"stages": stages, "evaluations": evaluations, "evaluations_pending": pending}
