"""The state of each stage, from its files and at most one `squeue`."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from metalearn.cluster import scheduler
from metalearn.cluster.attempts import Attempt
from metalearn.paths import exists, matching
from metalearn.runs.folders import StageFolder, to_run
from metalearn.runs.locks import is_held


@dataclass(frozen=True)
class Status:
    state: Literal["done", "running", "queued", "failed", "blocked", "cancelled", "new"]
    detail: str = ""
    attempt: Attempt | None = None
    job: str | None = None

    @property
    def live(self) -> bool:
        return self.state in ("running", "queued")


def launcher_lock(out: Path, launcher: str) -> Path:
    """A local launcher holds this for as long as it lives."""
    return out / ".locks" / f"launcher-{launcher}"


def survey(out: Path, parents: Mapping[str, str | None]) -> dict[str, Status]:
    """`parents` must list each stage after its parent."""
    live_jobs = functools.cache(scheduler.live_jobs)
    lives = functools.cache(lambda launcher: is_held(launcher_lock(out, launcher)))

    def unfinished(name: str) -> Status:
        attempt = Attempt.latest(out, name)
        submission = attempt.submission() if attempt else {}
        if (
            not attempt or not submission or exists(attempt.outcome)
        ):  # what it made has since been deleted
            return Status("new", StageFolder(out, name).progress())
        job, started = submission.get("slurm_id"), exists(attempt.log())
        if exists(attempt.cancelled):
            return Status("cancelled", StageFolder(out, name).progress(), attempt, job)
        if job and job in live_jobs():
            state, reason = live_jobs()[job]
            if state == "PENDING":
                return Status("queued", "" if reason == "None" else reason, attempt, job)
            return Status("running", StageFolder(out, name).progress(), attempt, job)
        if (
            not job
            and lives(submission["launcher"])
            and not any(matching(attempt.folder, "*.cause"))
        ):
            return Status(
                "running" if started else "queued", StageFolder(out, name).progress(), attempt
            )
        parent = parents[name]
        if not started and parent and statuses[parent].state in ("failed", "blocked", "cancelled"):
            return Status("blocked", f"{parent} did not finish", attempt, job)
        cause = attempt.cause() if started else None
        return Status("failed" if cause else "cancelled", cause or "", attempt, job)

    statuses: dict[str, Status] = {}
    left = set(to_run(out, dict(parents)))
    for name in parents:
        status = unfinished(name) if name in left else Status("done")
        # It may have finished, and left the queue, since the disk was read.
        finished_since = name in left and not status.live and exists(StageFolder(out, name).model)
        statuses[name] = Status("done") if finished_since else status
    return statuses


def submitted_by(out: Path, grid: str) -> set[str]:
    """The stages whose latest attempt was this grid's."""
    attempts = {path.name: Attempt.latest(out, path.name) for path in matching(out, "jobs/*")}
    return {
        name
        for name, attempt in attempts.items()
        if attempt and attempt.submission().get("grid") == grid
    }


def cancel(statuses: Mapping[str, Status]) -> list[str]:
    """Stop the live stages. They save if they can, and nothing requeues them."""
    live = {name: status for name, status in statuses.items() if status.live}
    for status in live.values():
        if status.attempt:
            status.attempt.cancelled.touch()
    scheduler.cancel(status.job for status in live.values() if status.job)
    return list(live)
