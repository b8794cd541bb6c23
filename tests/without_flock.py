"""Start eight runs of one experiment at once, as on a disk where flock fails or does nothing."""

import errno
import fcntl
import json
import multiprocessing
import sys

from metalearn.process import tune_process

JOBS = 8


def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def job(number):
    fcntl.flock = refuse if number % 2 else lambda *_: None
    together.wait()
    return run(sys.argv[1])["stages"][0]


if __name__ == "__main__":
    tune_process()
    from transformers import XLMRobertaModel  # noqa: F401 (loaded once, before the fork)

    from metalearn import run

    forking = multiprocessing.get_context("fork")
    together = forking.Barrier(JOBS)
    with forking.Pool(JOBS) as pool:
        print(json.dumps(pool.map(job, range(JOBS), chunksize=1)))
