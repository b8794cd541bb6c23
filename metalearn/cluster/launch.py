"""Launching a grid: submit what is neither finished nor under way, and nothing else."""

import logging
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from filelock import SoftFileLease

from metalearn.cluster import scheduler
from metalearn.cluster.arrays import Array, arrange
from metalearn.cluster.attempts import Attempt
from metalearn.cluster.gather import gather, is_settled
from metalearn.cluster.job import Job
from metalearn.cluster.local import LocalRunner
from metalearn.cluster.machine import jobs_at_once
from metalearn.cluster.status import Status, cancel, launcher_lock, survey
from metalearn.config.grid import Cell, Grid, select
from metalearn.config.profile import Profile
from metalearn.errors import UserError
from metalearn.runs.disk import DiskEstimate, estimate_disk
from metalearn.runs.folders import StageFolder
from metalearn.runs.locks import Lock
from metalearn.runs.manifest import Manifest
from metalearn.runs.plan import Plan, plan_cells
from metalearn.tracking.runs import log_summary
lazy from metalearn.cluster.slurm import Slurm

log = logging.getLogger(__name__)


@dataclass
class Launch:
    """One launch of a grid, through SLURM if there is a profile and otherwise on this machine."""

    grid: Grid
    profile: Profile | None = None
    only: Sequence[str] = ()
    jobs: int | None = None
    dry_run: bool = False

    plan: Plan = field(init=False)
    manifest: Manifest = field(init=False)
    chosen: list[Cell] = field(init=False)
    statuses: dict[str, Status] = field(init=False)
    to_run: list[str] = field(init=False)
    disk: DiskEstimate = field(init=False)
    scripts: list[str] = field(default_factory=list, init=False)

    def go(self) -> None:
        grid, out = self.grid, self.grid.runtime.out
        cells = grid.cells()
        chosen = select(cells, self.only)
        self._check_layouts(
            {experiment.parallel.ranks for cell in chosen for experiment in cell.experiments}
        )
        self.chosen, self.plan = chosen, plan_cells(grid, cells, chosen, self.dry_run)
        parents = {name: planned.parent for name, planned in self.plan.stages.items()}
        shown = grid.settings.model_dump(
            include={"quoted", "quoted_by_type", "note", "keep_models"}
        )
        self.manifest = Manifest(
            out, grid.name, self.plan.cells, parents, wandb=grid.runtime.wandb.model_dump(), **shown
        )
        if self.dry_run:
            self._decide()
            if self.profile:
                self.scripts = self._slurm.scripts(self._arrays(), self._live_jobs())
            return
        (out / ".locks").mkdir(parents=True, exist_ok=True)
        with ExitStack() as until_done:
            # A lease, not flock: two login nodes may share a disk that has no working flock.
            with SoftFileLease(out / ".locks" / "launch"):
                self._decide()
                if self.disk.models > self.disk.free:
                    raise UserError(
                        f"{grid.name} needs {self.disk}. Choose another `out`, or set keep_models=best"
                    )
                log.info(
                    "%s: %d of %d stages to run; %s",
                    grid.name,
                    len(self.to_run),
                    len(self.statuses),
                    self.disk,
                )
                self.manifest.save()
                for name in self.statuses:
                    StageFolder(out, name).tidy_after_a_kill()
                gather(self.manifest)
                cancel({name: self.statuses[name] for name in self.to_run})
                if self.profile:
                    self._slurm.submit_arrays(
                        self._arrays(), self._live_jobs(), self._attempt, grid.name
                    )
                    return
                attempts = self._claim(until_done)
            if attempts:
                LocalRunner(self.plan.stages, attempts, self._at_once).run(
                    lambda: gather(self.manifest)
                )
        if self.to_run and is_settled(self.manifest):
            log_summary(self.manifest)

    def _check_layouts(self, rank_counts: set[int]) -> None:
        if self.profile:
            self._slurm = Slurm(self.profile, self.grid.runtime.out, self.grid.name)
            for ranks in rank_counts:
                self._slurm.parameters(ranks)
            self._at_once = self.jobs or self.profile.max_jobs
            self._array_limit = self.profile.max_array_size or self._site_array_limit()
        else:
            self._at_once = jobs_at_once(self.jobs, max(rank_counts, default=1))

    def _site_array_limit(self) -> int:
        try:
            return scheduler.array_limit()
        except UserError:
            if self.dry_run:
                return scheduler.DEFAULT_ARRAY_LIMIT
            raise

    def _decide(self) -> None:
        parents, out = self.plan.parents, self.grid.runtime.out
        self.statuses, self.to_run = survey(out, parents), []
        for name, status in self.statuses.items():
            # A queued job whose parent has failed is doomed, though SLURM may not have said so yet.
            doomed = status.state == "queued" and status.job and parents[name] in self.to_run
            if doomed or not (status.live or status.state == "done"):
                self.to_run.append(name)
        stages = [self.plan.stages[name] for name in self.to_run]
        self.disk = estimate_disk(stages, self.grid.settings.keep_models, self._at_once, out)

    def _live_jobs(self) -> dict[str, str]:
        return {
            name: status.job for name, status in self.statuses.items() if status.live and status.job
        }

    def _arrays(self) -> list[Array]:
        unfinished = {name for name, status in self.statuses.items() if status.state != "done"}
        waits_for = {
            name: parent if (parent := self.plan.stages[name].parent) in unfinished else None
            for name in self.to_run
        }
        for parent in set(waits_for.values()) - {None, *self.to_run, *self._live_jobs()}:
            raise UserError(f"{parent} is running outside SLURM. Wait for it, or cancel it")
        ranks = {name: self.plan.stages[name].runtime.parallel.ranks for name in self.to_run}
        return arrange(waits_for, ranks, self._at_once, self._array_limit)

    def _attempt(self, name: str) -> Attempt:
        planned, attempt = self.plan.stages[name], Attempt.new(self.grid.runtime.out, name)
        assert planned.stage
        job = Job(runtime=planned.runtime, stages=[planned.stage], group=self.grid.name)
        attempt.job.write_text(job.model_dump_json(), encoding="utf-8")
        return attempt

    def _claim(self, until_done: ExitStack) -> dict[str, Attempt]:
        launcher = uuid.uuid4().hex[:12]
        lock = Lock(launcher_lock(self.grid.runtime.out, launcher))
        lock.try_to_take()  # its name is new, so nobody has it
        until_done.callback(lock.release)
        attempts = {name: self._attempt(name) for name in self.to_run}
        for attempt in attempts.values():
            attempt.submit(grid=self.grid.name, launcher=launcher)
        return attempts
