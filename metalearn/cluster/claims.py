"""Jobs that grids share. One is stopped only when every grid that waits for it has cancelled."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from metalearn.cluster.attempts import Attempt
from metalearn.cluster.status import Status, cancel, submitted_by, survey
from metalearn.paths import matching
from metalearn.runs.locks import launch_lease
from metalearn.runs.manifest import Manifest


@dataclass(frozen=True)
class Cancellation:
    """What became of a grid's live jobs."""

    cancelled: list[str]
    kept: dict[str, list[str]]
    """The jobs that go on, each with the other grids that wait for it."""


def cancel_grid(manifest: Manifest, stage: str | None) -> Cancellation:
    """Withdraw from the jobs with `stage` in their name and all that follow them, or from all."""
    out, grid = manifest.out, manifest.name
    with launch_lease(out):  # so that no launch starts to wait for a job as it is being stopped
        # Earlier launches with other settings may have jobs that the grid's record has dropped.
        ours = submitted_by(out, grid) | _claimed_by(out, grid)
        dropped = ours - manifest.jobs.parents.keys()
        jobs = replace(manifest.jobs, stages=dict.fromkeys(sorted(dropped)) | manifest.parents)
        chosen, parents = {}, jobs.parents
        for name, status in survey(jobs).items():
            if stage is None or stage in name or parents[name] in chosen:
                chosen[name] = status
        return withdraw(out, grid, chosen)


def _claimed_by(out: Path, grid: str) -> set[str]:
    attempts = {path.name: Attempt.latest(out, path.name) for path in matching(out / "jobs")}
    return {name for name, attempt in attempts.items() if attempt and grid in attempt.claims()}


def withdraw(out: Path, grid: str, statuses: Mapping[str, Status]) -> Cancellation:
    """Drop the grid's claim on these jobs, and stop those that no other grid waits for."""
    kept = {}
    for name, status in statuses.items():
        if status.live and status.attempt:
            status.attempt.withdraw_claim(grid)
            others = [one for one in status.attempt.claims() if Manifest.is_launched(out, one)]
            if others:
                kept[name] = sorted(others)
    return Cancellation(
        cancel({name: statuses[name] for name in statuses if name not in kept}), kept
    )
