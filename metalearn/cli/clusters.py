"""`metalearn clusters`."""

from typing import Annotated

import typer

from metalearn.errors import UserError
lazy from metalearn.methods.dreca import cluster_table
lazy from metalearn.runs.folders import StageFolder


def clusters(
    stage: Annotated[str, typer.Argument(help="A stage's folder, or its name in ./runs.")],
) -> None:
    """Show the size and typical pairs of each of a stage's DReCa clusters."""
    found = cluster_table([folder.path for folder in StageFolder.find(stage).chain()])
    if found is None:
        raise UserError(f"{stage} did not use DReCa")
    for label, number, size, premise, hypothesis in found.rows:
        if label:
            print(f"\n{label}, cluster {number}: {size} pairs")
        print(f"  {premise}\n    => {hypothesis}")
    print(f"\n{found.note}")
