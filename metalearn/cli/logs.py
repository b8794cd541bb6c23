"""`metalearn logs`."""

import shutil
import sys
from typing import Annotated

import typer

from metalearn.cli.common import Cluster, Launched, name_and_settings
from metalearn.errors import UserError, suggestion
from metalearn.paths import exists
lazy from metalearn import api
lazy from metalearn.cluster.attempts import Attempt
lazy from metalearn.cluster.status import survey


def logs(
    arguments: Launched = None,
    stage: Annotated[str | None, typer.Option(help="Any part of a job's name.")] = None,
    rank: Annotated[int, typer.Option(min=0, help="Whose log.")] = 0,
    cluster: Cluster = None,
) -> None:
    """Print the log of a job: by default a failed one, else a running one, else the last."""
    manifest = api.find_launched(*name_and_settings(arguments), cluster)
    statuses = survey(manifest.jobs)
    names = [name for name in statuses if (stage or "") in name]
    if not names:
        raise UserError(
            f"{manifest.name} has no job '{stage}', {suggestion(stage or '', statuses)}"
        )
    names.sort(key=lambda name: {"failed": 2, "running": 1}.get(statuses[name].state, 0))
    for name in reversed(names):
        attempt = Attempt.latest(manifest.out, name)
        if attempt and exists(attempt.log(rank)):
            print(f"{name} ({statuses[name].state}): {attempt.log(rank)}", file=sys.stderr)
            with attempt.log(rank).open(errors="replace") as file:
                shutil.copyfileobj(file, sys.stdout)
            return
    raise UserError(f"no log of rank {rank} yet")
