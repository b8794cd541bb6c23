"""`metalearn cancel`."""

from dataclasses import replace
from typing import Annotated

import typer

from metalearn.cli.common import Cluster, Json, Launched, emit, name_and_settings
lazy from metalearn import api
lazy from metalearn.cluster import status


def cancel(
    arguments: Launched = None,
    stage: Annotated[
        str | None,
        typer.Option(help="Only jobs with this in their name, and all that follow them."),
    ] = None,
    cluster: Cluster = None,
    as_json: Json = False,
) -> None:
    """Stop a grid's queued and running jobs. The next launch carries on."""
    manifest = api.find_launched(*name_and_settings(arguments), cluster)
    # Earlier launches with other settings may have jobs that the grid's record has since dropped.
    dropped = status.submitted_by(manifest.out, manifest.name) - manifest.jobs.parents.keys()
    jobs = replace(manifest.jobs, stages=dict.fromkeys(dropped) | manifest.parents)
    chosen, parents = {}, jobs.parents
    for name, found in status.survey(jobs).items():
        if stage is None or stage in name or parents[name] in chosen:
            chosen[name] = found
    cancelled = status.cancel(chosen)
    emit({"cancelled": cancelled}, f"Cancelled {len(cancelled)} job(s).", as_json)
