"""What runs inside a SLURM job. submitit pickles these objects, so they hold only plain values."""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

lazy from submitit.helpers import TorchDistributedEnvironment

from metalearn.cluster import scheduler
from metalearn.cluster.attempts import Attempt
from metalearn.cluster.rank import work
from metalearn.engine.rendezvous import on_one_machine
from metalearn.engine.signals import StopRequest, stop_requests
from metalearn.errors import Interrupted, UserError, describe
from metalearn.files import digest
from metalearn.paths import exists
lazy from metalearn.cluster.gather import gather, is_settled
lazy from metalearn.runs.manifest import Manifest
lazy from metalearn.tracking.runs import log_summary

log = logging.getLogger(__name__)

_REQUEUEING = threading.Lock()


@dataclass(frozen=True)
class StageTask:
    """One rank of an attempt."""

    folder: str
    max_requeues: int

    def __call__(self) -> None:
        attempt, rank = Attempt(Path(self.folder)), int(os.environ["SLURM_PROCID"])
        # Replace submitit's signal handlers, which would save on rank 0 alone, inside the handler.
        with stop_requests() as stop:
            try:
                self._begin(attempt, rank, stop)
                try:
                    work([attempt], stop)
                except Interrupted as interruption:
                    # Other ranks exit quietly, as an error would end the job before the requeue.
                    if rank == 0:
                        log.info("%s", interruption)
                        self._carry_on(attempt)
                    return
            except Exception as error:
                attempt.fail(rank, describe(error))
                print(f"error: {describe(error)}", file=sys.stderr, flush=True)
                os._exit(1)  # after a failure, tearing down the process groups can hang
            if rank == 0 and (submission := attempt.submission()) and submission.grid:
                _gather(attempt.folder.parents[2], submission.grid)

    def _begin(self, attempt: Attempt, rank: int, stop: StopRequest) -> None:
        if exists(attempt.cancelled):
            raise UserError("the stage was cancelled")
        attempt.cause_file(rank).unlink(missing_ok=True)  # from before a requeue
        if restarts() > self.max_requeues:  # SLURM can requeue a job without asking it
            raise UserError(_gave_up(self.max_requeues))
        _describe_ranks(self.folder)
        if rank == 0:
            threading.Thread(
                target=self._requeue_before_the_kill, args=(attempt, stop), daemon=True
            ).start()

    def _requeue_before_the_kill(self, attempt: Attempt, stop: StopRequest) -> None:
        """Requeue as soon as SLURM starts ending the job, since SIGKILL follows in seconds."""
        while stop.signal != signal.SIGTERM:
            time.sleep(0.1)
        with suppress(UserError):
            while _state() == "RUNNING":  # a grace period
                time.sleep(5)
            if not (exists(attempt.outcome) or exists(attempt.cancelled)):
                requeue_unless_cancelled(self.max_requeues)

    def _carry_on(self, attempt: Attempt) -> None:
        if exists(attempt.cancelled) or not requeue_unless_cancelled(self.max_requeues):
            attempt.cancelled.touch()
            raise UserError("the stage was cancelled")


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def requeue_unless_cancelled(max_requeues: int) -> bool:
    """Call after a signal. Returns False if the signal was someone's `scancel`."""

    def look_and_requeue() -> bool:
        # A request that got no answer may have been carried out, so each try looks first.
        facts = scheduler.job_facts(_job_id())
        if int(facts["Restarts"]) > restarts():
            return True  # it has been done
        preempted = facts.get("PreemptTime", "None") != "None"
        if facts["JobState"] != "RUNNING" and facts["Reason"] != "TimeLimit" and not preempted:
            return False
        if restarts() >= max_requeues:
            raise UserError(_gave_up(max_requeues))
        log.info("Requeueing job %s", _job_id())
        scheduler.command("scontrol", "requeue", _job_id())
        return True

    with _REQUEUEING:
        return scheduler.outwait(look_and_requeue, for_ever=True)


def _state() -> str:
    return scheduler.outwait(lambda: scheduler.job_facts(_job_id()), for_ever=True)["JobState"]


def _job_id() -> str:
    # For an array's last element, SLURM_JOB_ID is the whole array.
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _gave_up(max_requeues: int) -> str:
    return (
        f"stopped again after {max_requeues} requeue(s), the profile's max_requeues. Launch again "
        "to carry on"
    )


def _describe_ranks(folder: str) -> None:
    # SLURM chose the visible GPUs; each rank picks among them.
    TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))
    # Its default is in the home folder, where NFS can make it hang at exit.
    os.environ.setdefault(
        "TRITON_CACHE_DIR", str(Path(tempfile.gettempdir(), f"triton-{os.getuid()}"))
    )
    if os.environ["SLURM_JOB_NUM_NODES"] == "1":
        name = digest([folder, os.environ["SLURM_JOB_ID"], restarts()])[:16]
        os.environ.update(on_one_machine(Path(tempfile.gettempdir(), f"metalearn-{name}")))


def _gather(out: Path, grid: str) -> None:
    try:
        manifest = Manifest.load(out, grid)
        gather(manifest)
        if is_settled(manifest):
            log_summary(manifest)
    except Exception as error:  # the stage is safe, and failing now would hold back its children
        log.warning("The grid's tables were not updated: %s", describe(error))
