"""A grid's results, a row for each cell."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from metalearn.files import write_text
from metalearn.report.formats import csv_table, figure_text, markdown_table, markdown_text
from metalearn.runs.folders import StageFolder, figure_of
from metalearn.runs.manifest import CellRecord, Manifest

UNLIKE = "†"


@dataclass(frozen=True)
class CellResult:
    cell: CellRecord
    seeds: int
    """How many of its seeds have finished. The scores are their mean."""
    dev: float | None
    dev_spread: float | None
    """The standard deviation over seeds."""
    test: float | None
    test_spread: float | None
    test_rows: int | None
    test_rows_in_training: int
    dev_borrowed_from: str
    """The tasks that `dev` was scored on, where the target has no dev set. Otherwise empty."""

    @property
    def note(self) -> str:
        borrowed = self.dev_borrowed_from and f"dev is of {self.dev_borrowed_from}"
        return "; ".join(
            filter(None, ["zero-shot" if self.cell.facts["zero_shot"] else "", borrowed])
        )

    @property
    def figures(self) -> dict[str, Any]:
        return {
            "seeds_done": self.seeds,
            "dev": self.dev,
            "test": self.test,
            "test_sd": self.test_spread,
            "test_n": self.test_rows,
            "test_n_in_training": self.test_rows_in_training,
            "published": self.cell.published,
            "published_in": self.cell.citation,
            "dev_sd": self.dev_spread,
        }


def cell_results(manifest: Manifest) -> list[CellResult]:
    return [
        _cell_result(cell, [StageFolder(manifest.out, name) for name in cell.stages])
        for cell in manifest.cells
    ]


def _cell_result(cell: CellRecord, folders: list[StageFolder]) -> CellResult:
    results = [folder.result() for folder in folders if folder.done]

    def on_target(split: str, figure: str | None = None) -> list[Any]:
        figures = (figure_of(result, cell.facts["target"], split, figure) for result in results)
        return [value for value in figures if value is not None]

    dev, lenders = on_target("dev"), ""
    if not dev and (
        borrowing := [result for result in results if not result["target"] and result["chosen_on"]]
    ):
        dev = [result["dev_score"] for result in borrowing]
        lenders = ", ".join(borrowing[0]["chosen_on"]) if cell.facts["target"] else ""
    test, rows = on_target("test"), on_target("test", "n")
    seen = max(
        (
            result.get("test_rows_in_training", {}).get(cell.facts["target"], 0)
            for result in results
        ),
        default=0,
    )
    figures = *_over_seeds(dev), *_over_seeds(test)
    return CellResult(cell, len(results), *figures, rows[0] if rows else None, seen, lenders)


def _over_seeds(values: list[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(
        values
    ) > 1 else None


def with_spread(figure: float | None, spread: float | None) -> str:
    return figure_text(figure) + (f" ± {spread:.2f}" if spread is not None else "")


def readable_rows(results: Sequence[CellResult]) -> tuple[list[str], list[list[str]]]:
    """A header and rows for people to read. Columns that no cell fills are left out."""
    rows = [
        {
            "cell": result.cell.name,
            "seeds": f"{result.seeds}/{len(result.cell.stages)}",
            "dev": with_spread(result.dev, result.dev_spread),
            "test": with_spread(result.test, result.test_spread),
            "n": str(result.test_rows or ""),
            "published": figure_text(result.cell.published) + UNLIKE * bool(result.cell.unlike),
            "also in training": str(result.test_rows_in_training or ""),
            "note": result.note,
        }
        for result in results
    ]
    header = (
        [column for column in rows[0] if any(row[column] for row in rows)] if rows else ["cell"]
    )
    return header, [[row[column] for column in header] for row in rows]


def caveat(manifest: Manifest) -> str:
    unlike = sorted({setting for cell in manifest.cells for setting in cell.unlike})
    return (
        f"{UNLIKE} Our setting is unlike the published figure's, in: {', '.join(unlike)}."
        if unlike
        else ""
    )


def record_rows(results: Sequence[CellResult]) -> tuple[list[str], list[list[Any]]]:
    """A header and rows for programs to read: a column for each axis, then the figures."""
    figures = list(results[0].figures) if results else []
    axes = list(dict.fromkeys(axis for result in results for axis in result.cell.labels))
    header = [f"axis:{axis}" if axis in figures else axis for axis in axes] + figures
    return header, [
        [*map(result.cell.labels.get, axes), *result.figures.values()] for result in results
    ]


def write_tables(manifest: Manifest, results: Sequence[CellResult]) -> None:
    table = markdown_table(*readable_rows(results))
    write_text(
        manifest.folder / "results.md",
        f"{table}\n{markdown_text(caveat(manifest))}".rstrip() + "\n",
    )
    write_text(manifest.folder / "results.csv", csv_table(*record_rows(results)))
