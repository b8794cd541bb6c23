"""After each job: rewrite the grid's tables and delete the models that it does not keep."""

from metalearn.cluster.status import submitted_by, survey
from metalearn.report.tables import write_tables
from metalearn.runs.manifest import Manifest
from metalearn.runs.results import cell_results
from metalearn.runs.retention import prune_models


def gather(manifest: Manifest) -> None:
    # Jobs can end together. One that overwrote newer tables notices that here, and writes again.
    written = None
    while (results := cell_results(manifest)) != written:
        write_tables(manifest, results)
        written = results
    if manifest.keep_models != "all":
        # Another grid's model may have been waiting for this one. A plain `run`'s is left alone.
        out = manifest.out
        pruning = [grid.name for grid in Manifest.every(out) if grid.keep_models != "all"]
        prune_models(out, {job for grid in pruning for job in submitted_by(out, grid)})


def is_settled(manifest: Manifest) -> bool:
    """Whether nothing more will happen without a new launch."""
    return not any(status.live for status in survey(manifest.jobs).values())
