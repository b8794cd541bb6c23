"""The state of each job, from its files and at most one `squeue`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from metalearn.cluster import scheduler
from metalearn.cluster.attempts import Attempt
from metalearn.paths import exists, matching
from metalearn.runs.folders import StageFolder
from metalearn.runs.job_tree import JobTree
from metalearn.runs.locks import is_held

DID_NOT_FINISH = ("failed", "blocked", "cancelled")


@dataclass(frozen=True)
class Status:
    """The state of a stage, or of a batch of evaluations."""

    state: Literal["done", "running", "queued", "failed", "blocked", "cancelled", "new"]
    detail: str = ""
    attempt: Attempt | None = None
    job: str | None = None
    """The job's id in SLURM."""

    @property
    def live(self) -> bool:
        return self.state in ("running", "queued")


def launcher_lock(out: Path, launcher: str) -> Path:
    """A local launcher holds this for as long as it lives."""
    return out / ".locks" / f"launcher-{launcher}"


def survey(jobs: JobTree) -> dict[str, Status]:
    """The status of every job of the tree."""
    out, parents = jobs.out, jobs.parents
    live_jobs = functools.cache(scheduler.live_jobs)
    lives = functools.cache(lambda launcher: is_held(launcher_lock(out, launcher)))

    def unfinished(name: str) -> Status:
        attempt, progress = Attempt.latest(out, name), StageFolder(out, name).progress()
        submission = attempt and attempt.submission()
        # An attempt that succeeded means that what it made has since been deleted.
        if not attempt or not submission or exists(attempt.outcome):
            return Status("new", progress or _why_again(StageFolder(out, name)))
        job, started = submission.slurm_id, exists(attempt.log())
        if exists(attempt.cancelled):
            return Status("cancelled", progress, attempt, job)
        if submission.slurm_job and submission.slurm_job in live_jobs():
            state, reason = live_jobs()[submission.slurm_job]
            if state == "PENDING":
                return Status("queued", "" if reason == "None" else reason, attempt, job)
            return Status("running", progress, attempt, job)
        if not job and lives(submission.launcher) and not matching(attempt.folder, "*.cause"):
            return Status("running" if started else "queued", progress, attempt)
        parent = parents[name]
        if not started and parent and statuses[parent].state in DID_NOT_FINISH:
            return Status("blocked", f"{parent} did not finish", attempt, job)
        cause = attempt.cause() if started else None
        return Status("failed" if cause else "cancelled", cause or "", attempt, job)

    statuses: dict[str, Status] = {}
    left = set(jobs.to_run())
    in_doubt = set(jobs.to_check(left))
    for name in parents:
        status = unfinished(name) if name in left or name in in_doubt else Status("done")
        # It may have finished, and left the queue, since the disk was read.
        if not status.live and (name not in left or jobs.has_output(name)):
            status = Status("done")
        statuses[name] = status
    return statuses


def _why_again(folder: StageFolder) -> str:
    if folder.is_outdated:
        return "an earlier stage was trained again, to other weights"
    return "its model was deleted" if folder.done else ""


def submitted_by(out: Path, grid: str) -> set[str]:
    """The jobs whose latest attempt was this grid's."""
    submitted = set()
    for path in matching(out / "jobs"):
        attempt = Attempt.latest(out, path.name)
        if (submission := attempt and attempt.submission()) and submission.grid == grid:
            submitted.add(path.name)
    return submitted


def anything_under_way(out: Path) -> list[str]:
    """The names of all the jobs in `out` that are running or queued, whoever started them."""
    names = [path.name for path in matching(out / "jobs")]
    statuses = survey(JobTree(out, dict.fromkeys(names)))
    locked = [
        path.stem
        for path in matching(out, "*.partial")
        if is_held(StageFolder(out, path.stem).lock)
    ]
    return sorted({*locked, *(name for name, status in statuses.items() if status.live)})


def cancel(statuses: Mapping[str, Status]) -> list[str]:
    """Stop the live jobs. They save if they can, and nothing requeues them."""
    live = {name: status for name, status in statuses.items() if status.live}
    slurm_jobs = set()
    for status in live.values():
        if status.attempt:
            status.attempt.cancelled.touch()
            if (submission := status.attempt.submission()) and submission.slurm_job:
                slurm_jobs.add(submission.slurm_job)
    scheduler.cancel(slurm_jobs)
    return list(live)
