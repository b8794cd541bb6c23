"""A grid's results, a row for each cell."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metalearn.files import write_text
from metalearn.formats import csv_table, figure_text, markdown_table, markdown_text
from metalearn.report.shots import readable_shot_tables
from metalearn.runs.manifest import CellRecord, Manifest, left_out_text
from metalearn.runs.results import CellResult, evaluation_rows

UNLIKE = "†"


def has_one_figure(result: CellResult) -> bool:
    """Whether a cell is summed up by its target's score, and not by a language-by-shot table."""
    return bool(result.cell.facts.target) or not result.cell.evaluates


def readable_rows(results: Sequence[CellResult]) -> tuple[list[str], list[list[str]]]:
    """A header and rows for people to read. Columns that no cell fills are left out."""
    rows = list(map(_readable_row, results))
    header = (
        [column for column in rows[0] if any(row[column] for row in rows)] if rows else ["cell"]
    )
    return header, [[row[column] for column in header] for row in rows]


def _readable_row(result: CellResult) -> dict[str, str]:
    cell, notes = result.cell, []
    if cell.facts.zero_shot:
        notes.append("zero-shot")
    if result.stale:
        notes.append("stale")
    if cell.left_out:
        notes.append("left out")
    if result.dev_borrowed_from:
        notes.append(f"dev is of {result.dev_borrowed_from}")
    return {
        "cell": cell.name,
        "seeds": f"{result.seeds}/{len(cell.models)}",
        "dev": result.dev.text() if result.dev else "",
        "test": result.test.text() if result.test else "",
        "n": str(result.test_rows or ""),
        "saw": result.saw,
        "published": published_text(cell),
        "also in training": str(result.test_rows_in_training or ""),
        "note": "; ".join(notes),
    }


def published_text(cell: CellRecord) -> str:
    return figure_text(cell.published) + (UNLIKE if cell.unlike else "")


def caveat(results: Sequence[CellResult]) -> str:
    notes = [stale_text(results), left_out_text(_why_left_out(results))]
    if unlike := sorted({setting for result in results for setting in result.cell.unlike}):
        notes.append(
            f"{UNLIKE} Our setting is unlike the published figure's, in: {', '.join(unlike)}."
        )
    return " ".join(filter(None, notes))


def _why_left_out(results: Sequence[CellResult]) -> dict[str, str]:
    """The reasons, by cell. Tables may be shared, so a local path is cut down to its last part."""
    cells = [result.cell for result in results if result.cell.left_out]
    return {cell.name: re.sub(r"(?<!\S)/\S*/", "", cell.left_out) for cell in cells}


def stale_text(results: Sequence[CellResult]) -> str:
    """A sentence on the cells whose inputs have changed, if there are any."""
    stale = [result for result in results if result.stale]
    if not stale:
        return ""
    # A report may be shared, so it holds no local path.
    inputs = {name if "://" in name else Path(name).name for one in stale for name in one.stale}
    return (
        f"The scores of {len(stale)} cell(s) are stale, because these have changed: "
        f"{', '.join(sorted(inputs))}. Launch again to renew them."
    )


def record_rows(results: Sequence[CellResult]) -> tuple[list[str], list[list[Any]]]:
    """A header and rows for programs to read: a column for each axis, then the figures."""
    figures = list(results[0].figures) if results else []
    axes = list(dict.fromkeys(axis for result in results for axis in result.cell.labels))
    reasons = _why_left_out(results)
    columns = [*figures, "stale", *(["left_out"] if reasons else [])]
    header = [f"axis:{axis}" if axis in columns else axis for axis in axes] + columns
    rows = []
    for result in results:
        row = [*map(result.cell.labels.get, axes), *result.figures.values(), bool(result.stale)]
        rows.append([*row, reasons.get(result.cell.name, "")] if reasons else row)
    return header, rows


def write_tables(manifest: Manifest, results: Sequence[CellResult]) -> None:
    """Write results.md, results.csv and, for a grid with `evaluate`, evaluations.csv."""
    parts = []
    for table in readable_shot_tables(results):
        parts += [
            f"## {markdown_text(table.title)}",
            markdown_table(table.header, table.rows),
            markdown_text(table.note),
        ]
    parts += [markdown_table(*readable_rows(results)), markdown_text(caveat(results))]
    write_text(
        manifest.folder / "results.md", "\n\n".join(part.rstrip() for part in parts if part) + "\n"
    )
    write_text(manifest.folder / "results.csv", csv_table(*record_rows(results)))
    if any(result.cell.evaluates for result in results):
        rows = evaluation_rows(results)
        for row in rows:
            del row["dir"]  # the table may be shared, and the folder moved
        header = list(dict.fromkeys(column for row in rows for column in row))
        write_text(
            manifest.folder / "evaluations.csv",
            csv_table(header, [list(map(row.get, header)) for row in rows]),
        )
