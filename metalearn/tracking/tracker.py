"""The process that uploads one W&B run.

Run as `python -m metalearn.tracking.tracker FOLDER`, it works until its stdin closes.
"""

import signal
import sys
import threading
from pathlib import Path

from metalearn.engine.signals import STOP_SIGNALS
lazy from metalearn.tracking.runs import TrackedRun
lazy from metalearn.tracking.upload import Upload


def main(folder: Path) -> None:
    # SLURM signals every process of a job, and the last steps still have to be uploaded.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    ended, said = threading.Event(), []

    def listen() -> None:
        said.append(sys.stdin.read())
        ended.set()

    threading.Thread(target=listen, daemon=True).start()
    run = TrackedRun.load(folder)
    upload = Upload.online_if_possible(run)
    while not ended.wait(1):
        upload.catch_up()
    upload.finish(said[0] or "failed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
