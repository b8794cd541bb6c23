"""What follows each finished job: the grid's tables, and giving back disk."""

from metalearn.cluster.status import submitted_by, survey
from metalearn.report.tables import write_tables
from metalearn.runs.disk import prune_models
from metalearn.runs.manifest import Manifest
from metalearn.runs.results import cell_results


def gather(manifest: Manifest) -> None:
    # Jobs end at the same moment. Whoever overwrites newer tables sees that here, and writes again.
    written = None
    while (results := cell_results(manifest)) != written:
        write_tables(manifest, results)
        written = results
    if manifest.keep_models != "all":
        prune_models(manifest, submitted_by(manifest.out, manifest.name))


def is_settled(manifest: Manifest) -> bool:
    """Whether nothing more will happen without a new launch."""
    return not any(status.live for status in survey(manifest.jobs).values())
