"""Process-wide tuning, for processes that run only metalearn. Apply it before importing torch."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from metalearn.lazy_libraries import import_libraries_lazily


def tune_process() -> None:
    # OpenMP's threads spin for milliseconds between operations, which slows a step a hundredfold
    # once any other process wants one of their cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # By default, garbage collection takes a quarter of the time to import torch and transformers.
    gc.set_threshold(50_000)
    import_libraries_lazily()


@contextmanager
def exiting_quickly() -> Iterator[None]:
    """If the body exits with status 0, skip freeing objects one by one, which takes over a second.

    Threads are still joined, and the exit handlers that the body registers still run.
    """
    succeeded = False

    @atexit.register
    def leave() -> None:
        if succeeded:
            with suppress(OSError, ValueError):  # the usual exit reports output that is lost
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(0)

    try:
        yield
    except SystemExit as stop:
        succeeded = not stop.code
        raise
