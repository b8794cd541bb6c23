"""Running a grid's jobs on this machine, a bounded number at a time."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from metalearn.cluster.attempts import Attempt
from metalearn.cluster.machine import share_of_machine
from metalearn.cluster.pool import POLL_SECONDS, WorkerPool
from metalearn.cluster.status import survey
from metalearn.engine.signals import StopRequest, stop_requests
from metalearn.errors import Interrupted, UserError
from metalearn.paths import exists, has_appeared
from metalearn.runs.folders import StageFolder
from metalearn.runs.job_tree import JobTree

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_REPORTS = 30


@dataclass(frozen=True)
class LocalJob:
    """A stage or a batch of evaluations that is waiting for a slot."""

    attempt: Attempt
    parent: str | None
    ranks: int


@dataclass
class _Slot:
    index: int
    pool: WorkerPool | None = None
    job: str | None = None

    def dismiss(self) -> None:
        if self.pool:
            self.pool.close()
        self.pool = self.job = None


class LocalRunner:
    """Starts each job once its parent's model is there and a slot is free."""

    def __init__(self, out: Path, jobs: Mapping[str, LocalJob], at_once: int) -> None:
        self._out, self._waiting, self._total = out, dict(jobs), len(jobs)
        self._slots = [_Slot(index) for index in range(at_once)]

    def run(self, after_each: Callable[[], None]) -> None:
        """Run until all jobs have ended. A failure stops only the jobs that depend on it."""
        with stop_requests() as stop:
            try:
                self._run_jobs(after_each, stop)
            except OSError:
                self._save_running_jobs()
                raise
            finally:
                for slot in self._slots:
                    slot.dismiss()
        if stop:
            raise Interrupted("The grid was stopped, and its running stages were saved")

    def _run_jobs(self, after_each: Callable[[], None], stop: StopRequest) -> None:
        reported = time.monotonic()
        while (self._waiting and not stop) or self._busy():
            for slot in self._slots:
                if slot.job and self._ended(slot, bool(stop)):
                    after_each()
                if not slot.job and not stop and (name := self._next_ready()):
                    self._start(slot, name)
            if time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                reported = time.monotonic()
                for name in self._busy():
                    log.info("%s: %s", name, StageFolder(self._out, name).progress() or "running")
            time.sleep(POLL_SECONDS if self._busy() or not self._waiting else 2)

    def _save_running_jobs(self) -> None:
        """Have the running jobs save, so that an error in the launcher loses no training."""
        while self._busy():
            for slot in self._slots:
                if slot.job:
                    self._ended(slot, stop=True)
            time.sleep(POLL_SECONDS)

    def _busy(self) -> list[str]:
        return [slot.job for slot in self._slots if slot.job]

    def _next_ready(self) -> str | None:
        for name, job in list(self._waiting.items()):
            attempt, parent = job.attempt, job.parent
            if parent in self._waiting or parent in self._busy():
                continue
            if exists(attempt.cancelled):
                del self._waiting[name]
            elif parent is None or StageFolder(self._out, parent).has_model:
                return name
            elif not self._busy() and not self._is_coming(parent):
                if not StageFolder(self._out, parent).is_current:  # or else nothing needs its model
                    log.info("%s: not started, because %s did not finish", name, parent)
                del self._waiting[name]
        return None

    def _is_coming(self, parent: str) -> bool:
        """Whether another launcher is making this stage's model, or just has."""
        live = survey(JobTree(self._out, {parent: None, "a child": parent}))[parent].live
        return live or StageFolder(self._out, parent).has_model

    def _start(self, slot: _Slot, name: str) -> None:
        job = self._waiting.pop(name)
        ranks, attempt = job.ranks, job.attempt
        if not slot.pool or slot.pool.size != ranks or slot.pool.stopping:
            slot.dismiss()
            slot.pool = WorkerPool(ranks, share_of_machine(slot.index, len(self._slots), ranks))
        attempt.log().touch()
        slot.pool.begin(attempt, to_log=True)
        slot.job = name
        log.info("%s: started (%d of %d)", name, self._total - len(self._waiting), self._total)

    def _ended(self, slot: _Slot, stop: bool) -> bool:
        assert slot.pool
        attempt = slot.pool.attempt
        if stop or has_appeared(attempt.cancelled):
            slot.pool.stop()
        try:
            if not slot.pool.finished():
                return False
            slot.job = None
        except Interrupted:
            attempt.cancelled.touch()
            slot.dismiss()
        except UserError as error:
            log.error("%s: failed: %s", slot.job, error)
            slot.dismiss()
            with attempt.log().open("a", encoding="utf-8") as file:
                print(f"error: {error}", file=file)
        return True
