"""Where the program's own messages go."""

import logging
import sys


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: the progress bar replaces sys.stderr, to keep messages above itself.
        print(self.format(record), file=sys.stderr, flush=True)


def show_messages(quiet: bool = False) -> None:
    handler = _Stderr()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("metalearn")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.ERROR if quiet else logging.INFO)
