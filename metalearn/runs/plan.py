"""A grid's cells as a tree of stages, in which a shared stage stands once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from metalearn.config.documents import GRIDS, locate
from metalearn.config.grid import Cell, Grid, load_grid
from metalearn.config.settings import Runtime
from metalearn.errors import NotOnDisk, UserError
from metalearn.runs.manifest import CellRecord
from metalearn.runs.prepare import Preparer
from metalearn.training.recipe import COMMON_SETTINGS, Recipe, recipes, warn_of_idle_settings
from metalearn.training.stage import Stage


@dataclass(frozen=True)
class Planned:
    name: str
    parent: str | None
    recipe: Recipe
    runtime: Runtime
    stage: Stage | None
    """None when its data or model was not on disk to look at. Its name is then a placeholder."""


@dataclass
class Plan:
    cells: list[CellRecord] = field(default_factory=list)
    stages: dict[str, Planned] = field(default_factory=dict)
    """Parents come before their children."""
    wanted: set[str] = field(default_factory=set)
    """The stages of the cells that were chosen to run."""

    @property
    def parents(self) -> dict[str, str | None]:
        return {name: planned.parent for name, planned in self.stages.items() if name in self.wanted}


def plan_cells(grid: Grid, cells: Sequence[Cell], chosen: Sequence[Cell], dry_run: bool) -> Plan:
    """Check every cell's settings, and only then fetch and tokenise for the `chosen` ones."""
    name, runtime = grid.name, grid.runtime
    chains = [[recipes(experiment, f"{name}, cell {cell.name}") for experiment in cell.experiments] for cell in cells]
    experiments = [experiment for cell in cells for experiment in cell.experiments]
    warn_of_idle_settings(experiments)
    for experiment in experiments:
        experiment.with_ranks(experiment.parallel.ranks)
        if experiment.out != runtime.out:
            raise UserError(f"{name}: all cells of a grid must have the same `out`")

    planner, chosen_ids = _Planner(runtime), set(map(id, chosen))
    # Chosen cells go first, so that the others find the data that they share with them.
    for cell, cell_chains in sorted(zip(cells, chains, strict=True), key=lambda pair: id(pair[0]) not in chosen_ids):
        for experiment, chain in zip(cell.experiments, cell_chains, strict=True):
            for recipe in chain:
                try:
                    planner.add(recipe, experiment.runtime(), id(cell) in chosen_ids, dry_run)
                except UserError as error:
                    raise UserError(f"{error} (in {name}, cell {cell.name})") from None
    reference = grid.settings.published_with
    originals = load_grid(locate(reference, GRIDS, beside=GRIDS)).cells() if reference else []
    published = {(cell.citation, cell.published, cell.labels.get("finetune")): cell for cell in originals}
    for cell, cell_chains in zip(cells, chains, strict=True):
        last, original = cell_chains[0][-1], published.get((cell.citation, cell.published, cell.labels.get("finetune")))
        unlike = _differences(last, recipes(original.experiments[0], name)[-1]) if original else []
        finals = list(dict.fromkeys(planner.names[chain[-1].key] for chain in cell_chains))
        stage, target = planner.plan.stages[finals[0]].stage, cell.experiments[0].target
        facts = last.for_target(target).facts | ({"zero_shot": stage.is_zero_shot(target)} if stage else {})
        planner.plan.cells.append(CellRecord(cell.labels, finals, facts, cell.published, cell.citation, unlike))
    return planner.plan


def _differences(ours: Recipe, theirs: Recipe) -> list[str]:
    def settings(recipe: Recipe) -> dict[str, object]:
        stages = list(filter(None, [recipe.parent, recipe]))
        own = {f"{stage.role}.{key}": value for stage in stages for key, value in stage.settings.items()}
        tasks = {name: task for stage in stages for name, task in stage.tasks.items()}
        return recipe.model_dump(include=COMMON_SETTINGS - {"seed", "precision", "score"}) | own | {"data": tasks}

    a, b = settings(ours), settings(theirs)
    return sorted(key for key in a.keys() | b.keys() if a.get(key) != b.get(key))


class _Planner:
    def __init__(self, runtime: Runtime) -> None:
        self.plan = Plan()
        self.names: dict[str, str] = {}
        self._fetching, self._looking = Preparer(runtime), Preparer(runtime, look_only=True)

    def add(self, recipe: Recipe, runtime: Runtime, wanted: bool, dry_run: bool) -> None:
        key = recipe.key
        if key not in self.names:
            stage = self._fetching.stage(recipe) if wanted and not dry_run else self._look(recipe, wanted)
            name = self.names[key] = stage.name if stage else f"{recipe.role}-{recipe.method}-unprepared-{key[:8]}"
            parent = self.names[recipe.parent.key] if recipe.parent else None
            self.plan.stages.setdefault(name, Planned(name, parent, recipe, runtime, stage))
        if wanted:
            self.plan.wanted.add(self.names[key])

    def _look(self, recipe: Recipe, wanted: bool) -> Stage | None:
        try:
            return self._looking.stage(recipe)
        except UserError as error:
            if wanted and not isinstance(error, NotOnDisk):
                raise
            return None
