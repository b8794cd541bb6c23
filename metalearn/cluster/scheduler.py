"""Wrappers around SLURM's commands. None needs `sacct`, which many sites lack."""

import functools
import logging
import math
import os
import re
import subprocess
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from metalearn.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_ARRAY_LIMIT = 1001
PATIENCE_SECONDS = 300
"""How long an outage of the controller is waited out, where someone is waiting for the answer."""

_LONGEST_PAUSE_SECONDS = 5
# What SLURM's commands say when the controller is down, restarting or overloaded.
_OUTAGE = re.compile(
    r"unable to contact slurm controller|socket timed out|zero bytes were transmitted"
    r"|connection (refused|reset|timed out|failure)|communication \w+ failure|standby mode"
    r"|temporarily (unavailable|unable|disabled)|try again|transport endpoint|broken pipe"
    r"|unexpected (missing socket|message received)|insane message length|message \w+ failure"
    r"|protocol authentication error|rate limit",
    re.IGNORECASE,
)
_QUEUE_LINE = re.compile(r"^(\d[\d_+]*)\|(\w+)\|([^|\n]*)\|(.*)$", re.MULTILINE)


class Unanswered(UserError):
    """The controller gave no answer. It may have carried out the request all the same."""


@dataclass(frozen=True)
class SlurmJob:
    """One job, named for good.

    An id alone will not do: SLURM gives it out again when its counter wraps or is reset, and
    another cluster has the same ids.
    """

    id: str
    folder: Path
    """Where its batch script and logs are. Each submission has a folder of its own."""


def failure(message: str) -> UserError:
    """The error for what a failed command said."""
    kind = Unanswered if _OUTAGE.search(message) else UserError
    return kind(" ".join(message.split()))


def command(*arguments: str, input: str | None = None) -> str:
    """Run one of SLURM's commands once, and return what it prints."""
    # A user's SQUEUE_PARTITION or SCANCEL_INTERACTIVE would change the answer.
    environment = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith(("SQUEUE_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(
            arguments,
            input=input,
            capture_output=True,
            errors="replace",
            timeout=120,
            env=environment,
        )
    except FileNotFoundError:
        raise UserError(
            f"{arguments[0]} is not on PATH. Run this on a login node of the cluster"
        ) from None
    except subprocess.TimeoutExpired:
        raise Unanswered(f"{arguments[0]} gave no answer in two minutes") from None
    if done.returncode < 0:  # SLURM signals every process of a job that it is ending
        raise Unanswered(f"{arguments[0]} was stopped by a signal")
    if done.returncode:
        raise failure(f"{arguments[0]} failed: {done.stderr}")
    return done.stdout


def outwait[T](ask: Callable[[], T], for_ever: bool = False) -> T:
    """Call `ask` until the controller answers, or has been away for `PATIENCE_SECONDS`."""
    deadline, pause = time.monotonic() + (math.inf if for_ever else PATIENCE_SECONDS), 1
    while True:
        try:
            return ask()
        except Unanswered as error:
            if time.monotonic() > deadline:
                raise
            if pause == 1:
                log.warning("%s. Waiting for SLURM's controller", error)
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def live_jobs() -> dict[SlurmJob, tuple[str, str]]:
    """The state and reason of each of this user's jobs that has not ended, from one call."""
    return outwait(_queue)


def _queue() -> dict[SlurmJob, tuple[str, str]]:
    lines = command(
        "squeue", f"--user={os.getuid()}", "--all", "--array", "--noheader", "--format=%i|%T|%r|%o"
    )
    return {
        SlurmJob(job, Path(script).parent): (state, reason)
        for job, state, reason, script in _QUEUE_LINE.findall(lines)
    }


def array_limit(wait: bool = True) -> int:
    ask = functools.partial(command, "scontrol", "show", "config")
    config = outwait(ask) if wait else ask()
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=DEFAULT_ARRAY_LIMIT))


def job_facts(job: str) -> dict[str, str]:
    """Ask once about a job. The caller waits out an outage."""
    shown = command("scontrol", "show", "job", job)
    return dict(re.findall(r"(?:^|\s)(JobState|Reason|Restarts|PreemptTime)=(\S+)", shown))


def await_controller() -> None:
    """Called by a batch script before srun, which would fail during an outage."""
    with suppress(UserError):  # then srun will say what is wrong, if anything is
        outwait(lambda: job_facts(os.environ["SLURM_JOB_ID"]), for_ever=True)


def cancel(jobs: Collection[SlurmJob]) -> None:
    """Cancel those of the jobs that are still in the queue."""

    def look_and_cancel() -> None:
        # Look again for each try: a controller that comes back may have started its ids afresh.
        if ids := [job.id for job in _queue() if job in jobs]:
            command("scancel", "--quiet", *ids)

    if jobs:
        outwait(look_and_cancel)
