"""Starting a job's ranks on this machine, and ending them all when one fails."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from metalearn.cluster.job import Job
from metalearn.config.documents import PACKAGE
from metalearn.engine.signals import StopRequest, stop_requests
from metalearn.engine.world import RENDEZVOUS
from metalearn.errors import EXIT_INTERRUPTED, Interrupted, UserError


def run_on_local_ranks(job: Job) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="metalearn-") as scratch, stop_requests() as stop:
        folder = Path(scratch)
        (folder / "job.json").write_text(job.model_dump_json(), encoding="utf-8")
        with _started(folder, job.runtime.parallel.ranks) as ranks:
            _supervise(ranks, folder, stop)
        return json.loads((folder / "outcome.json").read_bytes())


@contextmanager
def _started(folder: Path, count: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    # Ranks meet through a file and talk over loopback, so nothing listens on the network.
    defaults = {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // count)),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    shared = {
        "WORLD_SIZE": str(count),
        RENDEZVOUS: f"file://{folder / 'rendezvous'}",
        "PYTHONPATH": os.pathsep.join([*filter(None, sys.path), str(PACKAGE.parent), str(Path.cwd())]),
    }
    ranks: list[subprocess.Popen[bytes]] = []
    try:
        for rank in map(str, range(count)):
            command = [sys.executable, "-P", "-m", "metalearn.cluster.rank", str(folder)]
            environment = defaults | os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
            # In a group of their own, ranks get Ctrl-C once, from us. Their stdout must stay off ours.
            ranks.append(subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=2, process_group=0))
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.communicate()


def _supervise(ranks: list[subprocess.Popen[bytes]], folder: Path, stop: StopRequest) -> None:
    passed_on = False
    while True:
        codes = [process.poll() for process in ranks]
        # A killed rank comes first: the others only fail because it went.
        for code, rank in sorted((code, rank) for rank, code in enumerate(codes) if code):
            cause = folder / f"rank-{rank}.cause"
            if code == EXIT_INTERRUPTED or passed_on:
                raise Interrupted(cause.read_text(encoding="utf-8") if cause.exists() else "stopped while starting")
            ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise UserError(cause.read_text(encoding="utf-8") if cause.exists() else f"rank {rank} {ending}")
        if None not in codes:
            return
        if stop and not passed_on:
            for process in ranks:
                process.terminate()
            passed_on = True
        time.sleep(0.05)
