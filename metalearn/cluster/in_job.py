"""What runs inside a SLURM job. submitit pickles these objects, so they hold only plain values and import late."""

import logging
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from metalearn.cluster import scheduler
from metalearn.cluster.attempts import Attempt
from metalearn.cluster.rank import work
from metalearn.engine.rendezvous import on_one_machine
from metalearn.engine.signals import stop_requests
from metalearn.errors import Interrupted, UserError, describe
from metalearn.files import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageTask:
    """One rank of an attempt."""

    folder: str
    max_requeues: int

    def __call__(self) -> None:
        attempt, leads = Attempt(Path(self.folder)), os.environ["SLURM_PROCID"] == "0"
        # These replace submitit's handlers, which would have rank 0 alone save, inside the handler.
        with stop_requests() as stop:
            try:
                if attempt.cancelled.exists():
                    raise UserError("the stage was cancelled")
                if leads:
                    for earlier in attempt.folder.glob("rank-*.cause"):  # from before a requeue
                        earlier.unlink()
                if restarts() > self.max_requeues:  # SLURM can requeue a job without asking it
                    raise UserError(_gave_up(self.max_requeues))
                _describe_ranks(self.folder)
                try:
                    work([attempt], stop)
                except Interrupted as interruption:
                    # The others leave quietly: an error from them would end the job before it is requeued.
                    if leads:
                        log.info("%s", interruption)
                        _carry_on(attempt, self.max_requeues)
                    return
            except Exception as error:
                attempt.fail(int(os.environ["SLURM_PROCID"]), describe(error))
                print(f"error: {describe(error)}", file=sys.stderr, flush=True)
                os._exit(1)  # after a failure, tearing down the process groups can hang
            if leads and (grid := attempt.submission().get("grid")):
                _gather(attempt.folder.parents[2], grid)


def restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def requeue_unless_cancelled(max_requeues: int) -> bool:
    """Call after a signal. Returns False if the signal was someone's `scancel`."""
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # an array's last element has the id of the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    facts = scheduler.job_facts(job)
    if int(facts["Restarts"]) > restarts():
        return True  # SLURM has done it
    preempted = facts.get("PreemptTime", "None") != "None"
    if facts["JobState"] != "RUNNING" and facts["Reason"] != "TimeLimit" and not preempted:
        return False
    if restarts() >= max_requeues:
        raise UserError(_gave_up(max_requeues))
    log.info("Requeueing job %s", job)
    scheduler.command("scontrol", "requeue", job)
    return True


def _gave_up(max_requeues: int) -> str:
    return f"stopped again after {max_requeues} requeue(s), the profile's max_requeues. Launch again to carry on"


def _carry_on(attempt: Attempt, max_requeues: int) -> None:
    if attempt.cancelled.exists() or not requeue_unless_cancelled(max_requeues):
        attempt.cancelled.touch()
        raise UserError("the stage was cancelled")


def _describe_ranks(folder: str) -> None:
    from submitit.helpers import TorchDistributedEnvironment

    # SLURM chose the visible GPUs; each rank picks among them.
    TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))
    # Its default is in the home folder, where NFS can make it hang at exit.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(tempfile.gettempdir(), f"triton-{os.getuid()}")))
    if os.environ["SLURM_JOB_NUM_NODES"] == "1":
        name = digest([folder, os.environ["SLURM_JOB_ID"], restarts()])[:16]
        os.environ.update(on_one_machine(Path(tempfile.gettempdir(), f"metalearn-{name}")))


def _gather(out: Path, grid: str) -> None:
    from metalearn.cluster.gather import gather, is_settled
    from metalearn.experiments.manifest import Manifest
    from metalearn.report.tracking import log_summary

    try:
        manifest = Manifest.load(out, grid)
        gather(manifest)
        if is_settled(manifest):
            log_summary(manifest)
    except Exception as error:  # the stage is safe, and failing now would hold back its children
        log.warning("The grid's tables were not updated: %s", describe(error))
