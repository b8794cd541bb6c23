"""A report on one or more grids: an HTML page, and its tables as Markdown, LaTeX and CSV."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from metalearn.config.cells import cell_name
from metalearn.errors import UserError
from metalearn.files import write_text
from metalearn.formats import (
    Table,
    csv_table,
    latex_table,
    markdown_table,
    markdown_text,
)
from metalearn.methods.dreca import cluster_table
from metalearn.report import sections
from metalearn.report.answer_types import answer_type_tables
from metalearn.report.comparison import analyse_cells, best_of_each_target
from metalearn.report.illustrations import leaders, mistake_table, pictures, shot_pictures
from metalearn.report.shots import comparison_table, readable_shot_tables, shot_tables
from metalearn.report.summary import summary_lines
from metalearn.report.tables import UNLIKE, has_one_figure
from metalearn.runs.best import best_stage
from metalearn.runs.manifest import Manifest
from metalearn.runs.results import CellResult, cell_results


@dataclass(frozen=True)
class Report:
    """What `write_report` wrote."""

    summary: list[str]
    scores: list[Table]
    """The tables that it leads with."""
    files: dict[str, Path]


def write_report(grids: Sequence[Manifest], analysis_rows: int) -> Report:
    """Write a grid's report into its folder.

    A report on several grids compares them, and goes in reports/ under the first one's `out`.
    """
    name = "+".join(grid.name for grid in grids)
    folder = grids[0].folder if len(grids) == 1 else grids[0].out / "reports" / name
    results = cell_results(grids[0], online=True) if len(grids) == 1 else _side_by_side(grids)
    cells, by_shot = analyse_cells(results), shot_tables(results)
    bests = best_of_each_target(cells)
    best = next(iter(bests), None)

    leading = [*filter(None, [comparison_table(by_shot)]), *readable_shot_tables(results)]
    quoted = [one for grid in grids for one in grid.quoted]
    with_one_figure = [one for one in cells if has_one_figure(one.result)]
    scores = sections.score_tables(name, quoted, with_one_figure)
    details = list(filter(None, [sections.task_table(cells)]))
    details += answer_type_tables(grids, cells)
    details += filter(None, [sections.gain_table(cells), sections.subset_table(cells)])
    chains = ([stage.path for stage in one.folders[0].chain()] for one in leaders(cells))
    clusters = next(filter(None, map(cluster_table, chains)), None)
    mistakes = mistake_table(best) if best else None
    examples = [table for table in (clusters, mistakes) if table]
    summary = summary_lines(cells, [one for one in bests if has_one_figure(one.result)])

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        name=name,
        summary=summary,
        leading=leading,
        leading_pictures=list(shot_pictures(by_shot)),
        scores=scores,
        details=details,
        pictures=list(pictures(cells, analysis_rows)),
        examples=examples,
        best_mark=sections.BEST,
        unlike_mark=UNLIKE,
    )
    tables = leading + scores + details
    latex = [latex_table(table.title, table.header, table.rows, table.note) for table in tables]
    texts = {
        "html": page,
        "md": _markdown(name, summary, tables),
        "tex": "\n".join([r"% Needs \usepackage{booktabs,adjustbox}", *latex]),
        "csv": csv_table(*sections.records(cells)),
    }
    files = {extension: folder / f"report.{extension}" for extension in texts}
    for extension, text in texts.items():
        write_text(files[extension], text)
    link = folder / "best"
    link.unlink(missing_ok=True)
    if best and (stage := best_stage(best.result)):
        link.symlink_to(os.path.relpath(stage.path, folder))
        files["best"] = link
    return Report(summary, leading + scores, files)


def _side_by_side(grids: Sequence[Manifest]) -> list[CellResult]:
    """All their cells, each with its grid as one more axis."""
    names = [grid.name for grid in grids]
    if len(set(names)) < len(names):  # the same file, launched in several folders
        names = [f"{grid.out.name}/{grid.name}" for grid in grids]
    if len(set(names)) < len(names):
        raise UserError(
            "the grids of a report must differ in their name, or in that of their `out`"
        )
    results = []
    for name, grid in zip(names, grids, strict=True):
        for result in cell_results(grid, online=True):
            labels = {"grid": name} | {
                axis: label
                for axis, label in result.cell.labels.items()
                if (axis, label) != ("row", grid.name)
            }
            baseline = result.cell.baseline
            if baseline:
                baseline = f"{cell_name({'grid': name})} {baseline}"
            cell = result.cell.model_copy(update={"labels": labels, "baseline": baseline})
            results.append(replace(result, cell=cell))
    return results


def _markdown(name: str, summary: list[str], tables: list[Table]) -> str:
    parts = [f"# {markdown_text(name)}", *map(markdown_text, summary)]
    for table in tables:
        body = markdown_table(table.header, table.rows).rstrip()
        parts += [f"## {markdown_text(table.title)}", body, markdown_text(table.note)]
    return "\n\n".join(parts) + "\n"
