"""The `metalearn` command. The commands import lazily, so that `--help` is quick."""

import os
import sys

import typer

from metalearn.cli import bench, configs, data, doctor, follow, grid, results, run, tracking, use
from metalearn.cli.common import TAKES_SETTINGS
from metalearn.errors import EXIT_INTERRUPTED, Interrupted, UserError
from metalearn.messages import show_messages
from metalearn.process import tune_process

app = typer.Typer(
    help="Meta-learn from other languages and tasks, and measure what transfers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run.run,
    grid.grid,
    grid.debug,
    follow.status,
    follow.logs,
    follow.cancel,
    results.report,
    results.analyze,
    results.clusters,
    use.predict,
    use.score,
    tracking.sweep,
    tracking.sync,
    configs.configs,
    bench.bench,
    doctor.doctor,
):
    app.command(context_settings=TAKES_SETTINGS)(command)
app.add_typer(data.app, name="data")


def main() -> None:
    tune_process()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # users' text, whatever the locale
    show_messages(quiet=os.environ.get("RANK", "0") != "0")
    try:
        app(prog_name="metalearn")
    except Interrupted as stop:
        print(f"{stop}. Run the same command to carry on.", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
