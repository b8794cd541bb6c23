"""A grid's report: one self-contained page, and its tables as Markdown, LaTeX and CSV."""

import base64
from dataclasses import dataclass
from pathlib import Path

import jinja2

from metalearn.files import write_text
from metalearn.paths import exists
from metalearn.report import sections
from metalearn.report.answer_types import answer_type_tables
from metalearn.report.comparison import CellAnalysis, best_of_each_target, findings
from metalearn.report.formats import (
    csv_table,
    figure_text,
    latex_table,
    markdown_table,
    markdown_text,
)
from metalearn.report.illustrations import cluster_table, leaders, mistake_table, pictures
from metalearn.report.sections import Table
from metalearn.report.tables import UNLIKE
from metalearn.runs.manifest import Manifest


@dataclass(frozen=True)
class Report:
    summary: list[str]
    scores: list[Table]
    files: dict[str, Path]


def write_report(manifest: Manifest, analysis_rows: int) -> Report:
    found = findings(manifest)
    bests, scores = best_of_each_target(found), sections.score_tables(manifest, found)
    best, finished = (
        next(iter(bests), None),
        sum(one.result.seeds == len(one.cell.stages) for one in found),
    )
    summary = [
        f"{finished} of {len(found)} cells have finished.",
        *(line for one in bests for line in _summary(one)),
    ]
    if seen := [
        one.result.test_rows_in_training for one in found if one.result.test_rows_in_training
    ]:
        summary.append(
            f"In {len(seen)} cell(s), up to {max(seen):,} test rows are also in the training data."
        )
    details = answer_type_tables(manifest, found)
    details += filter(None, [sections.gain_table(found), sections.subset_table(found)])
    clusters = next(filter(None, (cluster_table(one.folders[0]) for one in leaders(found))), None)
    examples = list(filter(None, [clusters, best and mistake_table(best)]))

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    page = environment.from_string(
        Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    ).render(
        name=manifest.name,
        summary=summary,
        scores=scores,
        details=details,
        pictures=list(pictures(found, analysis_rows)),
        examples=examples,
        best_mark=sections.BEST,
        unlike_mark=UNLIKE,
    )
    markdown = [f"# {markdown_text(manifest.name)}", *map(markdown_text, summary)]
    for table in scores + details:
        markdown += [
            f"## {markdown_text(table.title)}",
            markdown_table(table.header, table.rows).rstrip(),
            markdown_text(table.note),
        ]
    latex = [
        latex_table(table.title, table.header, table.rows, table.note) for table in scores + details
    ]
    texts = {
        "html": page,
        "md": "\n\n".join(markdown) + "\n",
        "tex": "\n".join([r"% Needs \usepackage{booktabs,adjustbox}", *latex]),
        "csv": csv_table(*sections.records(found)),
    }
    files = {extension: manifest.folder / f"report.{extension}" for extension in texts}
    for extension, text in texts.items():
        write_text(files[extension], text)
    if best:
        files["best"] = _link_best(manifest, best)
    return Report(summary, scores, files)


def _link_best(manifest: Manifest, best: CellAnalysis) -> Path:
    """A link to the best cell's stage: of its seeds, the best on dev that still has its model."""
    folder = max(
        best.folders, key=lambda folder: (exists(folder.model), folder.result()["dev_score"] or 0)
    )
    link = manifest.folder / "best"
    link.unlink(missing_ok=True)
    link.symlink_to(Path("..", "..", folder.name))
    return link


def _summary(best: CellAnalysis) -> list[str]:
    where = f" on {best.result.dev_borrowed_from}" if best.result.dev_borrowed_from else ""
    lines = [f"The best on dev is {best.cell.name}, with {figure_text(best.result.dev)}{where}."]
    if test := best.interval:
        lines[0] += f" On {best.result.test_rows:,} test rows it scores {test.mean:.2f}"
        lines[0] += f" (95% interval {test.low:.1f} to {test.high:.1f})."
    if best.gain and best.baseline:
        meaning = {
            "may be noise": "which may be noise",
            "better": "a gain beyond noise",
            "worse": "a loss beyond noise",
        }
        lines.append(
            f"That is {best.gain.mean:+.2f} against {best.baseline.cell.name}, {meaning[sections.verdict(best)]}."
        )
    return lines
