"""Progress on stderr: a bar in a terminal, plain lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_display(
    title: str, first: int, total: int, visible: bool
) -> Iterator[Callable[[int, float], None]]:
    """Yields a function to call with each finished step and its loss."""
    began = last_line = time.monotonic()
    in_terminal = visible and sys.stderr.isatty()
    columns = TextColumn(title, markup=False), BarColumn(), TextColumn("{task.description}")
    # A debugger's prompt must not be painted over, so the bar is drawn only when a step ends.
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        auto_refresh=False,
        redirect_stdout=False,
        transient=True,
    )
    task = bar.add_task("", total=total, completed=first)

    def show(step: int, loss: float) -> None:
        nonlocal last_line
        now = time.monotonic()
        left = timedelta(seconds=round((now - began) / (step - first) * (total - step)))
        text = f"step {step}/{total}, loss {loss:.4f}, {left} left"
        if in_terminal:
            bar.update(task, completed=step, description=text, refresh=True)
        elif visible and (step in (first + 1, total) or now - last_line >= _SECONDS_BETWEEN_LINES):
            log.info("%s: %s", title, text)
            last_line = now

    if in_terminal:
        with bar:
            yield show
    else:
        yield show
