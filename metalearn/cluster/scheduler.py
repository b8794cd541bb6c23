"""Wrappers around SLURM's commands. None needs `sacct`, which many sites lack."""

import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable

from metalearn.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_ARRAY_LIMIT = 1001
PATIENCE_SECONDS = 600
"""How long an outage of the controller is waited out, where someone is waiting for the answer."""

_LONGEST_PAUSE_SECONDS = 15
# What SLURM's commands say when the controller is down, restarting or overloaded.
_OUTAGE = re.compile(
    r"unable to contact slurm controller|socket timed out|zero bytes were transmitted"
    r"|connection (refused|reset|timed out|failure)|communication \w+ failure|standby mode"
    r"|temporarily (unavailable|unable|disabled)|try again|transport endpoint|broken pipe"
    r"|unexpected (missing socket|message received)|insane message length|message \w+ failure"
    r"|protocol authentication error|rate limit",
    re.IGNORECASE,
)


class Unanswered(UserError):
    """The controller gave no answer. It may have carried out the request all the same."""


def ask_once(*arguments: str, input: str | None = None) -> str:
    """Run one of SLURM's commands, and return what it prints."""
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
        raise Unanswered(f"{arguments[0]} gave no answer in two minutes") from None
    if done.returncode:
        failure = Unanswered if _OUTAGE.search(done.stderr) else UserError
        raise failure(f"{arguments[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def outwait[T](ask: Callable[[], T]) -> T:
    """Call `ask` until the controller answers, or has been away for `PATIENCE_SECONDS`."""
    deadline, pause = time.monotonic() + PATIENCE_SECONDS, 1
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


def command(*arguments: str, input: str | None = None) -> str:
    """Run a command that is safe to repeat, waiting out any outage."""
    return outwait(lambda: ask_once(*arguments, input=input))


def live_jobs() -> dict[str, tuple[str, str]]:
    """The state and reason of each of this user's jobs that has not ended, from one call."""
    lines = command(
        "squeue", f"--user={os.getuid()}", "--all", "--array", "--noheader", "--format=%i|%T|%r"
    )
    return {
        job: (state, reason)
        for job, state, reason in (line.split("|", 2) for line in lines.splitlines())
    }


def array_limit(wait: bool = True) -> int:
    config = (command if wait else ask_once)("scontrol", "show", "config")
    limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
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
