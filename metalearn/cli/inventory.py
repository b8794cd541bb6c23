"""`metalearn list` and `metalearn clean`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from metalearn.cli.common import Cluster, Json, Launched, emit, name_and_settings, table
from metalearn.errors import UserError
lazy from metalearn import api
lazy from metalearn.cluster.status import anything_under_way
lazy from metalearn.formats import size_text
lazy from metalearn.runs.inventory import Item, inventory, remove_item
lazy from metalearn.runs.locks import launch_lease
lazy from metalearn.runs.manifest import Manifest


def list_contents(
    arguments: Launched = None, cluster: Cluster = None, as_json: Json = False
) -> None:
    """Show what a folder of runs holds, its size, and which grids need each part."""
    out, _ = api.find_out(*name_and_settings(arguments), cluster)
    rows, grids = _rows(inventory(out)), [grid.name for grid in Manifest.every(out)]
    total = sum(row["bytes"] for row in rows)
    text = f"{_table(rows)}\n\n{size_text(total)} in {out}. Grids: {', '.join(grids) or 'none'}"
    emit({"out": str(out), "bytes": total, "grids": grids, "items": rows}, text, as_json)


def clean(
    arguments: Launched = None,
    cluster: Cluster = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove it without asking.")] = False,
    as_json: Json = False,
) -> None:
    """Show the stages and evaluations that no grid needs, and remove them if you agree.

    That includes what `metalearn run` made with neither `evaluate` nor --cluster.
    """
    out, _ = api.find_out(*name_and_settings(arguments), cluster)
    shown = _unneeded(out)
    rows = _rows(shown)
    total = sum(row["bytes"] for row in rows)
    if not shown:
        emit(
            {"removed": False, "bytes": 0, "items": []},
            f"A grid needs all that is in {out}.",
            as_json,
        )
        return
    typer.echo(f"{_table(rows)}\n\nNo grid needs these {size_text(total)}.", err=as_json)
    agreed = yes or (sys.stdin.isatty() and typer.confirm("Remove them?", err=True))
    if agreed:
        with launch_lease(out):
            # A grid may have been launched while we waited for the answer.
            if _unneeded(out) != shown:
                raise UserError(f"{out} has changed since, so nothing was removed. Try again")
            for item in shown:
                remove_item(out, item)
    text = "Removed." if agreed else "Nothing was removed. With --yes, it would be."
    emit({"removed": agreed, "bytes": total, "items": rows}, text, as_json)


def _unneeded(out: Path) -> list[Item]:
    if live := anything_under_way(out):
        raise UserError(f"{live[0]} is running or queued in {out}. Clean up when it has ended")
    return [item for item in inventory(out) if not item.is_needed]


def _rows(items: list[Item]) -> list[dict[str, Any]]:
    return [
        {
            "name": one.name,
            "kind": one.kind,
            "bytes": one.size(),
            "grids": one.grids,
            "is_base": one.is_base,
        }
        for one in items
    ]


def _table(rows: list[dict[str, Any]]) -> str:
    lines = []
    for row in rows:
        users = ", ".join(row["grids"]) or ("a LoRA adapter" if row["is_base"] else "")
        lines.append((row["kind"], row["name"], size_text(row["bytes"]), users))
    return table(["what", "name", "size", "needed by"], lines)
