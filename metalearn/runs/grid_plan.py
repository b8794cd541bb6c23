"""Planning a grid: its cells' experiments in one plan, and the record that is kept of them."""

from collections.abc import Callable, Sequence

from metalearn.config.cells import Cell
from metalearn.config.documents import GRIDS, locate
from metalearn.config.grid import Grid, load_grid
from metalearn.credentials import redact
from metalearn.errors import UserError
from metalearn.runs.facts import differences
from metalearn.runs.manifest import CellRecord, Manifest
from metalearn.runs.plan import Plan, PlannedExperiment, few_shot_evaluations
from metalearn.training.recipe import recipes, warn_of_idle_settings


def cell_record(
    cell: Cell, seeds: Sequence[PlannedExperiment], unlike: Sequence[str] = ()
) -> CellRecord:
    return CellRecord(
        labels=cell.labels,
        models=list(dict.fromkeys(seed.last_model for seed in seeds)),
        evaluations=seeds[0].evaluations[seeds[0].last_model],
        facts=seeds[0].facts.model_copy(update={"model": redact(seeds[0].facts.model)}),
        evaluates=cell.experiments[0].evaluate is not None,
        baseline=cell.baseline,
        published=cell.published,
        citation=cell.citation,
        unlike=list(unlike),
        inputs=sorted({key for seed in seeds for key in seed.inputs}),
    )


def plan_grid(
    grid: Grid, cells: Sequence[Cell], chosen: Sequence[Cell], dry_run: bool
) -> tuple[Plan, Manifest]:
    """Check every cell's settings, and only then fetch and tokenise for the `chosen` ones."""
    for cell in cells:
        for experiment in cell.experiments:
            recipes(experiment, f"{grid.name}, cell {cell.name}")
            few_shot_evaluations(experiment, f"{grid.name}, cell {cell.name}")
            experiment.with_ranks(experiment.parallel.ranks)
            if experiment.out != grid.runtime.out:
                raise UserError(f"{grid.name}: all cells of a grid must have the same `out`")
    warn_of_idle_settings([experiment for cell in cells for experiment in cell.experiments])

    plan = Plan(grid.runtime, dry_run)
    chosen_ids = set(map(id, chosen))
    planned = {}
    # Chosen cells go first, so that the others find the data that they share with them.
    for cell in sorted(cells, key=lambda cell: id(cell) not in chosen_ids):
        try:
            planned[id(cell)] = [
                plan.add(one, grid.name, id(cell) in chosen_ids) for one in cell.experiments
            ]
        except UserError as error:
            raise UserError(f"{error} (in {grid.name}, cell {cell.name})") from None
    unlike = _unlike_published(grid)
    records = [cell_record(cell, planned[id(cell)], unlike(cell)) for cell in cells]
    shown = grid.settings.model_dump(include={"quoted", "quoted_by_type", "keep_models"})
    shown["note"] = redact(grid.settings.note)
    return plan, plan.manifest(grid.name, records, grid.runtime, **shown)


def _unlike_published(grid: Grid) -> Callable[[Cell], list[str]]:
    """Return a function that lists how a cell's settings differ from its published figure's."""
    reference = grid.settings.published_with
    originals = load_grid(locate(reference, GRIDS, beside=GRIDS)).cells() if reference else []
    by_figure = {cell.published_as: cell for cell in originals}

    def unlike(cell: Cell) -> list[str]:
        original = by_figure.get(cell.published_as)
        if not original:
            return []
        ours = recipes(cell.experiments[0], grid.name)
        theirs = recipes(original.experiments[0], grid.name)
        return differences(ours[-1], theirs[-1]) if ours and theirs else []

    return unlike
