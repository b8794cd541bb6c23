import time
from typing import Annotated

import typer

from metalearn.cli.common import Cluster, GridName, Json, Only, Overrides, emit, table
from metalearn.cli.follow import describe_grid
from metalearn.cli.run import describe_stages
from metalearn.errors import UserError
lazy from metalearn.cluster.api import run_here
lazy from metalearn.cluster.launch import Launch
lazy from metalearn.cluster.status import survey
lazy from metalearn.config.grid import load_grid, select
lazy from metalearn.config.overrides import parse_overrides
lazy from metalearn.config.profile import load_profile


def grid(
    name: GridName,
    overrides: Overrides = None,
    cluster: Cluster = None,
    only: Only = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="The most stages that run at once.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show cells, stages and scripts; run nothing.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run the stages of a grid that are not done or queued: through SLURM, or else here."""
    profile = load_profile(cluster)
    launch = Launch(
        load_grid(name, parse_overrides(overrides or []), profile),
        profile,
        only or (),
        jobs,
        dry_run,
    )
    launch.go()
    manifest = launch.manifest
    counts = {
        "cells": len(launch.chosen),
        "stages": len(launch.statuses),
        "to_run": len(launch.to_run),
    }
    report = {"grid": manifest.name, "dir": str(manifest.folder), **counts}
    line = "{cells} cells, {stages} stages, {to_run} to run".format(**counts)
    if dry_run:
        emit(
            report | {"disk": vars(launch.disk), "scripts": launch.scripts},
            f"{_preview(launch)}\n\n{line}",
            as_json,
        )
    elif profile:
        emit(
            report,
            f"{line}. The tables will fill in {manifest.folder}; follow them with `metalearn status`.",
            as_json,
        )
    else:
        statuses = survey(manifest.out, launch.plan.parents)
        failed = sum(
            status.state in ("failed", "blocked", "cancelled") for status in statuses.values()
        )
        emit(report | {"failed": failed}, describe_grid(manifest, statuses), as_json)
        if failed:
            raise UserError(
                f"{failed} stage(s) did not finish. See `metalearn logs`, and launch again to retry them"
            )


def _preview(launch: Launch) -> str:
    chosen, parents = {cell.name for cell in launch.chosen}, launch.plan.parents
    cells = [
        (cell.name, cell.published or "", " ".join(cell.stages))
        for cell in launch.plan.cells
        if cell.name in chosen
    ]
    stages = [(name, parents[name] or "", status.state) for name, status in launch.statuses.items()]
    scripts = [
        f"# ---- batch script {number} ----\n{script}"
        for number, script in enumerate(launch.scripts, start=1)
    ]
    tables = [
        table(["cell", "published", "last stage"], cells),
        table(["stage", "starts from", "state"], stages),
    ]
    return "\n\n".join([*tables, *scripts, f"Disk: {launch.disk}"])


def debug(
    name: GridName, overrides: Overrides = None, only: Only = None, as_json: Json = False
) -> None:
    """Run a grid's first matching cell in this very process, where a debugger works."""
    alone = {"parallel.ranks": 1, "parallel.shards": 1, "wandb.mode": "disabled"}
    loaded = load_grid(name, parse_overrides(overrides or []) | alone)
    cell = select(loaded.cells(), only or ())[0]
    typer.echo(f"Cell: {cell.name}", err=True)
    # A new folder each time: a finished stage must run all the same, and a debugged one must not enter the grid.
    out = loaded.runtime.out / "debug" / time.strftime("%Y%m%d-%H%M%S")
    experiment = cell.experiments[0].model_copy(update={"out": out})
    result = run_here(experiment, loaded.name)
    emit(result, describe_stages(result["stages"]), as_json)
