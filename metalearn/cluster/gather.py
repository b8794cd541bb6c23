"""After each job: rewrite the grid's tables and delete the models that it does not keep."""

from metalearn.cluster.status import submitted_by, survey
from metalearn.report.tables import write_tables
from metalearn.runs.disk import prune_models
from metalearn.runs.manifest import Manifest
from metalearn.runs.results import cell_results


def gather(manifest: Manifest) -> None:
    # Jobs can end together. One that overwrote newer tables notices that here, and writes again.
    written = None
    while (results := cell_results(manifest)) != written:
        write_tables(manifest, results)
        written = results
    if manifest.keep_models != "all":
        prune_models(manifest, submitted_by(manifest.out, manifest.name))


def is_settled(manifest: Manifest) -> bool:
    """Whether nothing more will happen without a new launch."""
    return not any(status.live for status in survey(manifest.jobs).values())
