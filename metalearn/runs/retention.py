"""Which models a grid keeps, and deleting those that no grid keeps."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from metalearn.files import remove
from metalearn.model.adapter_folder import is_adapter
from metalearn.paths import exists, matching
from metalearn.runs.bases import bases_in_use
from metalearn.runs.best import best_cells, best_stage, is_measured
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import Manifest
from metalearn.runs.results import CellResult, stored_results


def promised_models(grid: Manifest) -> set[str]:
    """The stages whose models `keep_models` asks for. A launch restores any that is missing."""
    match grid.keep_models:
        case "all":
            return set(grid.parents)
        case "final":
            return grid.parents.keys() - set(grid.parents.values())
        case "best":
            return _best_stages(stored_results(grid))
    return set()


def prune_models(out: Path, made_by_grids: Collection[str]) -> None:
    """Delete those of these stages' models that no grid in `out` keeps or needs."""
    grids = Manifest.every(out)
    listed = {name for grid in grids for name in grid.parents}
    models = {name: StageFolder(out, name).model for name in listed.intersection(made_by_grids)}
    models = {name: path for name, path in models.items() if exists(path)}
    if not models:
        return
    in_use = {path for grid in grids for path in grid.starting_models}
    for pattern in ("grids/*/best", "reports/*/best"):
        in_use.update(link.resolve() / "model" for link in matching(out, pattern))
    kept = {name for grid in grids for name in _kept_for_now(grid)}
    going = [
        path for name, path in models.items() if name not in kept and path.resolve() not in in_use
    ]
    bases = bases_in_use(out, going) if going else set()
    # Adapters go first, so that a kill leaves none without its base.
    for path in sorted(going, key=is_adapter, reverse=True):
        if path.resolve() not in bases:
            remove(path)


def _kept_for_now(grid: Manifest) -> Iterator[str | None]:
    jobs = grid.jobs
    yield from (*jobs.kept, *jobs.models_needed())
    if grid.keep_models != "best":
        return
    yield from (grid.parents[name] for name in jobs.kept)
    for result in stored_results(grid):
        # Neither a mean that lacks some seeds nor a score on other tasks rules a cell out.
        if not (result.is_finished and is_measured(result)):
            for name in result.cell.stages:
                yield from grid.with_ancestors(name)


def _best_stages(results: Sequence[CellResult]) -> set[str]:
    best = map(best_stage, best_cells([one for one in results if one.is_finished]))
    return {folder.name for folder in best if folder}
