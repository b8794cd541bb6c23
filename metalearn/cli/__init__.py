"""The `metalearn` command. The commands import lazily, so that `--help` is quick."""

import os
import sys
from collections.abc import Callable

import typer

from metalearn.cli import (
    analyze,
    bench,
    cancel,
    clusters,
    configs,
    data,
    debug,
    doctor,
    fit,
    grid,
    inventory,
    logs,
    merge,
    predict,
    report,
    run,
    score,
    status,
    sweep,
    sync,
)
from metalearn.cli.common import TAKES_SETTINGS
from metalearn.errors import EXIT_INTERRUPTED, Interrupted, TrialStopped, UserError
from metalearn.messages import show_messages
from metalearn.out_of_memory import explaining_memory
from metalearn.process import exiting_quickly, tune_process

app = typer.Typer(
    help="Meta-learn from other languages and tasks, and measure what transfers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
COMMANDS: dict[str, Callable[..., None]] = {
    "fit": fit.fit,
    "run": run.run,
    "grid": grid.grid,
    "debug": debug.debug,
    "status": status.status,
    "logs": logs.logs,
    "cancel": cancel.cancel,
    "report": report.report,
    "list": inventory.list_contents,
    "clean": inventory.clean,
    "analyze": analyze.analyze,
    "clusters": clusters.clusters,
    "predict": predict.predict,
    "merge": merge.merge,
    "score": score.score,
    "sweep": sweep.sweep,
    "sync": sync.sync,
    "configs": configs.configs,
    "bench": bench.bench,
    "doctor": doctor.doctor,
}
for name, command in COMMANDS.items():
    app.command(name, context_settings=TAKES_SETTINGS)(command)
app.add_typer(data.app, name="data")


def main() -> None:
    tune_process()
    # Users' text must print whatever the locale is.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    show_messages(quiet=os.environ.get("RANK", "0") != "0")
    try:
        with exiting_quickly(), explaining_memory("the command"):
            app(prog_name="metalearn")
    except TrialStopped as stop:  # an agent gives up after a few trials that exit with an error
        print(stop, file=sys.stderr)
    except Interrupted as stop:
        print(f"{stop}. Run the same command to carry on.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
