"""One rank of a job that a launcher left in a folder: `python -m metalearn.cluster.rank FOLDER`."""

import os
import sys
import threading
import traceback
from pathlib import Path

from metalearn.cluster.job import Job
from metalearn.engine.world import joined_world
from metalearn.errors import EXIT_INTERRUPTED, Interrupted, UserError, describe
from metalearn.files import write_json, write_text
from metalearn.messages import show_messages


def work(folder: Path) -> int:
    """Returns the exit code, having left in `folder` either the outcome or this rank's cause of failure."""
    rank = int(os.environ.get("RANK", 0))
    show_messages(quiet=rank > 0)
    try:
        job = Job.model_validate_json((folder / "job.json").read_bytes())
        with joined_world() as world:
            outcome = job.perform(world)
        if world.leads:
            write_json(folder / "outcome.json", outcome)
        return 0
    except (Exception, KeyboardInterrupt) as error:
        if not isinstance(error, UserError | Interrupted | OSError | KeyboardInterrupt):
            traceback.print_exc()
        write_text(folder / f"rank-{rank}.cause", describe(error))
        return EXIT_INTERRUPTED if isinstance(error, Interrupted | KeyboardInterrupt) else 1


def _die_with_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)  # the launcher holds this pipe open and never writes
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with_launcher, daemon=True).start()
    code = work(Path(sys.argv[1]))
    sys.stdout.flush()
    os._exit(code)  # after a failure, tearing down the process groups can hang
