"""The main loop of one rank.

Run as `python -m metalearn.cluster.rank`, it works on each attempt that stdin names.
"""

import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from metalearn.cluster.attempts import Attempt
from metalearn.engine.signals import StopRequest, stop_requests
from metalearn.errors import EXIT_INTERRUPTED, Interrupted, UserError, describe
from metalearn.files import write_json
from metalearn.messages import show_messages
from metalearn.process import tune_process
lazy from metalearn.cluster.job import Job
lazy from metalearn.engine.world import joined_world


def work(attempts: Iterable[Attempt], stop: StopRequest) -> None:
    """Run each attempt's job in one world. A failure leaves its cause in the attempt's folder."""
    rank, world = int(os.environ.get("RANK", 0)), None
    tune_process()
    show_messages(quiet=rank > 0)
    with ExitStack() as stack:
        for attempt in attempts:
            try:
                # torch takes seconds to load, so it loads only here, where signals are caught and
                # failures recorded.
                job = Job.model_validate_json(attempt.job.read_bytes())
                world = world or stack.enter_context(
                    joined_world(job.runtime.parallel.timeout_minutes)
                )
                findings = job.perform(world, stop)
            except Exception as error:
                if not isinstance(error, UserError | Interrupted | OSError):
                    traceback.print_exc()
                if not isinstance(error, Interrupted):
                    attempt.fail(rank, describe(error))
                raise
            if world.leads:
                write_json(attempt.outcome, findings)


def _attempts_from_launcher() -> Iterator[Attempt]:
    orders: queue.Queue[bytes] = queue.Queue()

    def listen() -> None:
        for line in sys.stdin.buffer:
            orders.put(line)
        os._exit(1)  # the launcher is gone

    threading.Thread(target=listen, daemon=True).start()
    while True:
        order = json.loads(orders.get())
        attempt = Attempt(Path(order["folder"]))
        if order["to_log"]:
            with attempt.log(int(os.environ["RANK"])).open("ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)
        yield attempt


if __name__ == "__main__":
    with stop_requests() as request:
        try:
            work(_attempts_from_launcher(), request)
        except Interrupted as interruption:
            if os.environ["RANK"] == "0":
                print(interruption, file=sys.stderr, flush=True)
            os._exit(EXIT_INTERRUPTED)
        finally:
            os._exit(1)  # after a failure, tearing down the process groups can hang
