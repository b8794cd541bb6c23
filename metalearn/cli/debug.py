"""`metalearn debug`."""

import time

import typer

from metalearn.cli.common import GridName, Json, Only, Overrides, emit
from metalearn.cli.run import describe_run
lazy from metalearn.cluster.experiment import run_here
lazy from metalearn.config.cells import select
lazy from metalearn.config.grid import load_grid
lazy from metalearn.config.overrides import parse_overrides


def debug(
    name: GridName, overrides: Overrides = None, only: Only = None, as_json: Json = False
) -> None:
    """Run a grid's first matching cell in this very process, where a debugger works."""
    alone = {"parallel.ranks": 1, "parallel.shards": 1, "wandb.mode": "disabled"}
    loaded = load_grid(name, parse_overrides(overrides or []) | alone)
    cell = select(loaded.cells(), only or ())[0]
    typer.echo(f"Cell: {cell.name}", err=True)
    # A new folder each time, so that a finished stage runs again and the grid is left alone.
    out = loaded.runtime.out / "debug" / time.strftime("%Y%m%d-%H%M%S")
    result = run_here(cell.experiments[0].model_copy(update={"out": out}), loaded.name)
    emit(result, describe_run(result), as_json)
