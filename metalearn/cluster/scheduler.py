"""Wrappers around SLURM's commands. None needs `sacct`, which many sites lack."""

import os
import re
import subprocess
from collections.abc import Iterable

from metalearn.errors import UserError

DEFAULT_ARRAY_LIMIT = 1001


def command(*arguments: str, input: str | None = None) -> str:
    # A user's SQUEUE_PARTITION or SCANCEL_INTERACTIVE would change the answer.
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(
            arguments, input=input, capture_output=True, text=True, timeout=120, env=environment
        )
    except FileNotFoundError:
        raise UserError(
            f"{arguments[0]} is not on PATH. Run this on a login node of the cluster"
        ) from None
    except subprocess.TimeoutExpired:
        raise UserError(f"{arguments[0]} gave no answer in two minutes") from None
    if done.returncode:
        raise UserError(f"{arguments[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def live_jobs() -> dict[str, tuple[str, str]]:
    """The state and reason of each of this user's jobs that has not ended, from one call."""
    lines = command(
        "squeue", f"--user={os.getuid()}", "--all", "--array", "--noheader", "--format=%i|%T|%r"
    )
    return {
        job: (state, reason)
        for job, state, reason in (line.split("|", 2) for line in lines.splitlines())
    }


def array_limit() -> int:
    limits = re.findall(
        r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", command("scontrol", "show", "config")
    )
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_LIMIT))


def job_facts(job: str) -> dict[str, str]:
    return dict(
        re.findall(
            r"(?:^|\s)(JobState|Reason|Restarts|PreemptTime)=(\S+)",
            command("scontrol", "show", "job", job),
        )
    )


def cancel(jobs: Iterable[str]) -> None:
    if listed := list(jobs):
        command("scancel", "--quiet", *listed)
