"""A grid's cells, and picking some of them by their labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from metalearn.config.settings import Experiment
from metalearn.credentials import redact
from metalearn.errors import UserError, suggestion


@dataclass(frozen=True)
class Cell:
    """One figure of a table: an experiment for each seed."""

    labels: dict[str, str]
    experiments: list[Experiment]
    published: float | None = None
    citation: str | None = None
    baseline: str | None = None
    """The name of the cell that it is compared with."""
    written: dict[str, str] = field(default_factory=dict)
    """The labels that the file gives it, before any override."""
    plain: dict[str, str] = field(default_factory=dict)
    """Its labels, without their remarks on overrides."""

    @property
    def name(self) -> str:
        return cell_name(self.labels)

    @property
    def published_as(self) -> tuple[str | None, float | None, str | None]:
        """Equal for the cells of two grids that stand for the same published figure."""
        return self.citation, self.published, self.written.get("finetune")


def cell_name(labels: Mapping[str, str]) -> str:
    return " ".join(label if axis == "row" else f"{axis}={label}" for axis, label in labels.items())


def select(cells: list[Cell], only: Sequence[str]) -> list[Cell]:
    """The cells that meet conditions like `shot=8` and `shot!=1`.

    Several `=` on one axis are alternatives.
    """

    def has(cell: Cell, axis: str, label: str) -> bool:
        return label in (cell.labels.get(axis), cell.plain.get(axis))

    known = {
        f"{axis}={label}"
        for cell in cells
        for axis, label in (*cell.labels.items(), *cell.plain.items())
    }
    wanted: dict[str, set[str]] = {}
    for condition in only:
        axis, _, label = condition.partition("=")
        label = label if condition in known else redact(label)
        if (plain := f"{axis.removesuffix('!')}={label}") not in known:
            raise UserError(f"no cell has {plain}, {suggestion(plain, known)}")
        if axis.endswith("!"):
            cells = [cell for cell in cells if not has(cell, axis[:-1], label)]
        else:
            wanted.setdefault(axis, set()).add(label)
    matching = [
        cell
        for cell in cells
        if all(any(has(cell, axis, label) for label in wanted[axis]) for axis in wanted)
    ]
    if not matching:
        raise UserError(f"no cell has {' and '.join(only)}")
    return matching
