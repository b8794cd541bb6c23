"""A lock that is released when its holder dies, on any shared disk.

flock alone would do, but some Lustre, GPFS and NFS mounts refuse it or confine it to one node. So
the holder also keeps a lease: a file that it touches regularly, and that others may take over once
it goes stale.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import SoftFileLease, Timeout

from metalearn.engine.signals import StopRequest
from metalearn.errors import Interrupted
from metalearn.paths import exists
lazy from metalearn.engine.world import World

log = logging.getLogger(__name__)

_LEASE_SECONDS = 30


class Lock:
    """An exclusive lock between processes, held as both an flock and a lease."""

    def __init__(self, path: Path) -> None:
        self._path, self._held = path, ExitStack()
        self._lease = SoftFileLease(
            _lease_file(path), lease_duration=_LEASE_SECONDS, on_compromise=self._lost
        )

    def try_to_take(self) -> bool:
        """Take the lock if it is free, and return whether that worked.

        To outwait a holder that died on another node, keep calling this on the same object.
        """
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack, suppress(Timeout):
            if _flock(stack.enter_context(self._path.open("ab"))):
                stack.enter_context(self._lease.acquire(blocking=False))
                self._held = stack.pop_all()
                return True
        return False

    def release(self) -> None:
        self._held.close()

    def _lost(self, loss: Any) -> None:
        if loss.reason == "owner-changed":
            log.error("Another job took over %s while this one stood still", self._path.name)
            os._exit(1)  # at once, because both would write to one folder


@contextmanager
def holding(path: Path, name: str, world: World, stop: StopRequest) -> Iterator[None]:
    """Hold a lock for all of a job's ranks, after waiting for any other job that has it."""
    lock, announced = Lock(path), False
    try:
        while True:
            if world.any(bool(stop)):
                raise Interrupted(f"stopped before {name} began")
            if world.on_leader(lock.try_to_take):
                break
            if not announced:
                log.info("%s: waiting for another job that is running it", name)
                announced = True
            time.sleep(1)
        yield
    finally:
        lock.release()


def launch_lease(out: Path) -> SoftFileLease:
    """Return the lock that launchers share. It is a lease, as a shared disk may lack flock."""
    (out / ".locks").mkdir(parents=True, exist_ok=True)
    return SoftFileLease(out / ".locks" / "launch")


def is_held(path: Path) -> bool:
    """Whether a living process holds the lock."""
    if not exists(path):
        return False
    with path.open("ab") as file:
        if not _flock(file):
            return True
    with suppress(FileNotFoundError):
        if time.time() - _lease_file(path).stat().st_mtime > 2 * _LEASE_SECONDS:
            return False
        with (
            suppress(Timeout),
            SoftFileLease(_lease_file(path), lease_duration=_LEASE_SECONDS, blocking=False),
        ):
            return False  # its holder was on this node, and is gone
        return True
    return False


def _flock(file: IO[bytes]) -> bool:
    """Try to flock the file. Return False only if another process is known to hold it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _lease_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")
