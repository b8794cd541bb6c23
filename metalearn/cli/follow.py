"""Following and stopping a launched grid."""

import shutil
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from metalearn.cli.common import Cluster, Json, emit, name_and_settings, table
from metalearn.errors import UserError, suggestion
from metalearn.paths import exists, is_dir, is_file
lazy from metalearn.cluster.attempts import Attempt
lazy from metalearn.cluster.status import Status, submitted_by, survey
lazy from metalearn.cluster.status import cancel as cancel_stages
lazy from metalearn.config.grid import Grid, load_grid
lazy from metalearn.config.profile import load_profile
lazy from metalearn.report.tables import caveat, cell_results, readable_rows
lazy from metalearn.runs.manifest import Manifest

Launched = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[GRID] [out=FOLDER]",
        help="A grid's file, name or folder. The default is the latest.",
    ),
]
_LISTED_STAGES = 40


def status(arguments: Launched = None, cluster: Cluster = None, as_json: Json = False) -> None:
    """Show a grid's results so far, and what is running, queued or failed."""
    manifest = find_launched(arguments, cluster)
    statuses = survey(manifest.out, manifest.parents)
    if not as_json:
        emit({}, describe_grid(manifest, statuses), as_json)
        return
    stages = [
        {
            "name": name,
            "parent": manifest.parents[name],
            "state": s.state,
            "detail": s.detail,
            "job": s.job,
        }
        for name, s in statuses.items()
    ]
    cells = [
        {"labels": r.cell.labels, "stages": r.cell.stages, **r.figures}
        for r in cell_results(manifest)
    ]
    counts = Counter(status.state for status in statuses.values())
    emit({"grid": manifest.name, "counts": counts, "stages": stages, "cells": cells}, "", as_json)


def logs(
    arguments: Launched = None,
    stage: Annotated[str | None, typer.Option(help="Any part of a stage's name.")] = None,
    rank: Annotated[int, typer.Option(min=0, help="Whose log.")] = 0,
    cluster: Cluster = None,
) -> None:
    """Print the log of a stage: by default a failed one, else a running one, else the last."""
    manifest = find_launched(arguments, cluster)
    names = [name for name in manifest.parents if (stage or "") in name]
    if not names:
        raise UserError(
            f"{manifest.name} has no stage '{stage}', {suggestion(stage or '', manifest.parents)}"
        )
    statuses = survey(manifest.out, manifest.parents)
    names.sort(key=lambda name: {"failed": 2, "running": 1}.get(statuses[name].state, 0))
    for name in reversed(names):
        attempt = Attempt.latest(manifest.out, name)
        if attempt and exists(attempt.log(rank)):
            print(f"{name} ({statuses[name].state}): {attempt.log(rank)}", file=sys.stderr)
            with attempt.log(rank).open(errors="replace") as file:
                shutil.copyfileobj(file, sys.stdout)
            return
    raise UserError(f"no log of rank {rank} yet")


def cancel(
    arguments: Launched = None,
    stage: Annotated[
        str | None, typer.Option(help="Only stages with this in their name, and their children.")
    ] = None,
    cluster: Cluster = None,
    as_json: Json = False,
) -> None:
    """Stop a grid's queued and running stages. They stay stopped until the next launch, which carries on."""
    manifest = find_launched(arguments, cluster)
    # Also those of earlier launches with other settings, which the grid's record has since dropped.
    parents = (
        dict.fromkeys(submitted_by(manifest.out, manifest.name) - manifest.parents.keys())
        | manifest.parents
    )
    chosen = {
        name: status
        for name, status in survey(manifest.out, parents).items()
        if stage is None or stage in name or stage in (parents[name] or "")
    }
    cancelled = cancel_stages(chosen)
    emit({"cancelled": cancelled}, f"Cancelled {len(cancelled)} stage(s).", as_json)


def find_out(arguments: list[str] | None, cluster: str | None) -> tuple[Path, str | None]:
    """The folder of runs that the arguments lead to, and the grid's name if they give one."""
    name, overrides = name_and_settings(arguments)
    if name and exists(Path(name, "grid.json")):
        folder = Path(name).resolve()
        return folder.parent.parent, folder.name
    profile = load_profile(cluster)
    out = Grid("settings", {}, Path.cwd(), overrides, profile).runtime.out
    if name is None or (not is_file(Path(name)) and is_dir(out / "grids" / name)):
        return out, name
    grid = load_grid(name, overrides, profile)
    return grid.runtime.out, grid.name


def find_launched(arguments: list[str] | None, cluster: str | None) -> Manifest:
    out, name = find_out(arguments, cluster)
    if name:
        return Manifest.load(out, name)
    if launched := Manifest.every(out):
        return launched[-1]
    raise UserError(
        f"no grid has been launched in {out}. Name one, or give the same `out` or --cluster as at launch"
    )


def describe_grid(manifest: Manifest, statuses: dict[str, Status]) -> str:
    worst_first = ["failed", "running", "blocked", "cancelled", "queued"]
    notable = [
        (name, s.state, s.job or "", s.detail)
        for state in worst_first
        for name, s in statuses.items()
        if s.state == state
    ]
    parts = [table(*readable_rows(cell_results(manifest))), caveat(manifest)]
    if notable:
        more = len(notable) - _LISTED_STAGES
        parts.append(
            table(["stage", "state", "job", ""], notable[:_LISTED_STAGES])
            + f"\n... and {more} more" * (more > 0)
        )
    counts = ", ".join(
        f"{count} {state}" for state, count in Counter(s.state for s in statuses.values()).items()
    )
    parts.append(
        f"{manifest.name}: {counts or 'no stages'}. Tables: {manifest.folder / 'results.md'} and .csv"
    )
    return "\n\n".join(filter(None, parts))
