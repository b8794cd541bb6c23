"""`metalearn cancel`."""

from typing import Annotated

import typer

from metalearn.cli.common import Cluster, Json, Launched, emit, name_and_settings
lazy from metalearn import api
lazy from metalearn.cluster.claims import cancel_grid


def cancel(
    arguments: Launched = None,
    stage: Annotated[
        str | None,
        typer.Option(help="Only jobs with this in their name, and all that follow them."),
    ] = None,
    cluster: Cluster = None,
    as_json: Json = False,
) -> None:
    """Stop a grid's jobs, but for those that another grid waits for. The next launch carries on."""
    done = cancel_grid(api.find_launched(*name_and_settings(arguments), cluster), stage)
    lines = [f"Cancelled {len(done.cancelled)} job(s)."]
    for name, grids in done.kept.items():
        lines.append(f"{name} goes on for {', '.join(grids)}. To stop it, cancel there too.")
    emit(vars(done), "\n".join(lines), as_json)
