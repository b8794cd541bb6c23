"""A report's tables, as plain text that can be rendered in any format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from metalearn.config.cells import cell_name
from metalearn.config.grid_settings import Quoted
from metalearn.evaluation.records import ALL_LABELS, NOTHING
from metalearn.formats import Table, figure_text
from metalearn.report.comparison import CellAnalysis, best_of_each_target
from metalearn.report.shots import GAP
from metalearn.report.statistics import Interval
from metalearn.report.tables import caveat, published_text, record_rows
from metalearn.report.verdicts import Comparison
from metalearn.runs.manifest import ENDINGS
from metalearn.runs.results import Spread

BEST = "★"
_OPTIONAL = ("mean over tasks", "dev", "note")
_CITATION = re.compile(r"(.*?)(?:, row (\d+))?")


@dataclass
class _Line:
    number: int | None
    name: str
    ours: dict[str, str] = field(default_factory=dict)
    published: dict[str, str] = field(default_factory=dict)


def score_tables(name: str, quoted: Sequence[Quoted], cells: Sequence[CellAnalysis]) -> list[Table]:
    """The targets' scores in the paper's shape, with a column for each way that a cell can end."""
    tables: dict[str, dict[str, _Line]] = {}

    def line(citation: str | None, label: str) -> _Line:
        title, number = _CITATION.fullmatch(citation or "Scores").groups()  # type: ignore[union-attr]
        new = _Line(int(number) if number else None, label)
        return tables.setdefault(title, {}).setdefault(label, new)

    for one in quoted:
        line(one.citation, f"{one.name} (quoted)").published[ENDINGS[1]] = figure_text(one.figure)
    best = best_of_each_target(cells)
    for analysis in cells:
        cell, column = analysis.cell, analysis.cell.ending
        labels = {axis: label for axis, label in cell.labels.items() if axis != "finetune"}
        entry = line(cell.citation, cell_name(labels) or name)
        if column in entry.ours:  # two kinds of fine-tuning that only their labels tell apart
            entry = line(cell.citation, cell.name)
        entry.ours[column] = _ours(analysis) + (f" {BEST}" if analysis in best else "")
        if analysis.result.saw not in ("", NOTHING, ALL_LABELS) or column == ENDINGS[-1]:
            entry.ours[column] += analysis.result.saw and f" (saw {analysis.result.saw})"
        if analysis.result.stale:
            entry.ours[column] += " (stale)"
        if cell.published is not None:
            entry.published[column] = published_text(cell)
    note = (
        f"Test scores in percent: the mean over seeds ± their standard deviation. {BEST} marks "
        f"each target's best cell on dev, and {GAP} one that has not finished. A zero-shot figure "
        "saw nothing of the target, and any other all its labels, unless it is marked. "
        f"{caveat([one.result for one in cells])}"
    )
    return [_pivot(title, list(lines.values()), note.strip()) for title, lines in tables.items()]


def _ours(analysis: CellAnalysis) -> str:
    result = analysis.result
    if result.test:
        text = result.test.text()
    elif result.dev:
        text = f"{result.dev.text()} (dev)"
    else:
        return "unscored" if result.seeds else GAP
    if result.is_finished:
        return text
    return f"{text} ({result.seeds} of {len(analysis.cell.models)} seeds)"


def _pivot(title: str, lines: list[_Line], note: str) -> Table:
    columns = [
        (ending, side)
        for ending in ENDINGS
        for side in ("ours", "published")
        if any(ending in getattr(line, side) for line in lines)
    ]
    header = [
        "row",
        "cell",
        *(ending if side == "ours" else "published" for ending, side in columns),
    ]
    rows = [
        [
            str(line.number or ""),
            line.name,
            *(getattr(line, side).get(ending, "") for ending, side in columns),
        ]
        for line in sorted(lines, key=lambda line: line.number or 0)
    ]
    first = 0 if any(line.number for line in lines) else 1  # only cited rows have numbers
    return Table(title, header[first:], [row[first:] for row in rows], note)


def task_table(cells: Sequence[CellAnalysis]) -> Table | None:
    """Every task that a cell's last model was scored or chosen on, if any is not its target."""
    by_cell: dict[str, dict[str, list[float]]] = {}
    has_others = False
    for analysis in cells:
        figures: dict[str, list[float]] = {}
        for model in analysis.result.models:
            scored = {one.task: one for one in model.evaluations if not one.shots}
            for task, one in scored.items():
                split = "test" if "test" in one.scores else "dev"
                figures.setdefault(f"{task} {split}", []).append(one.figure(split))
                has_others |= task != analysis.cell.facts.target and not analysis.cell.evaluates
            for task, score in model.stage.dev_scores().items() if model.stage else ():
                if task not in scored:
                    figures.setdefault(f"{task} dev", []).append(score)
                    has_others = True
        if figures:
            by_cell[analysis.cell.name] = figures
    if not has_others:
        return None
    columns = sorted({column for figures in by_cell.values() for column in figures})
    spreads = {
        name: [Spread.of(figures.get(column, [])) for column in columns]
        for name, figures in by_cell.items()
    }
    rows = [[name, *(one.text() if one else "" for one in row)] for name, row in spreads.items()]
    note = (
        "Accuracy, or F1 for questions, with the model's own heads: the mean over seeds ± their "
        "standard deviation."
    )
    return Table("Scores by task", ["cell", *columns], rows, note)


def gain_table(cells: Sequence[CellAnalysis]) -> Table | None:
    """Each cell's target score, and each of its scores by shot that has something to beat."""
    rows = [
        _gain_row(one)
        for cell in cells
        for one in cell.comparisons
        if one.ours.on_target or one.baseline or one.lacks_fair_baseline
    ]
    if not rows:
        return None
    note = (
        "Brackets are 95% intervals over test rows, clustered by premise or passage, and over "
        "seeds and draws where there are several. With one seed they leave out the luck of "
        "training, so a gain needs two seeds or more of each trained model to be tested. p is "
        "Holm-adjusted over the whole table. A baseline has the same data, budget and fine-tuning "
        "unless its row says otherwise."
    )
    header = [name for name in rows[0] if name not in _OPTIONAL or any(row[name] for row in rows)]
    return Table("Gain or noise", header, [[row[name] for name in header] for row in rows], note)


def _gain_row(one: Comparison) -> dict[str, str]:
    ours, result = one.ours, one.ours.result
    score = _with_interval(ours.interval) if ours.interval else figure_text(ours.mean)
    on_dev = any(rows.split == "dev" for rows in ours.rows)
    return {
        "cell": result.cell.name,
        "mean over tasks": ours.setting,
        "dev": figure_text(result.dev.mean) if ours.on_target and result.dev else "",
        "test": score + (" (dev)" if on_dev else ""),
        "saw": "; ".join(dict.fromkeys(evaluation.saw for evaluation in ours.evaluations)),
        "baseline": one.baseline or "",
        "gain": _gain_text(one),
        "p": _p_text(one.adjusted_p),
        "verdict": one.verdict,
        "note": one.caveat,
    }


def _gain_text(one: Comparison) -> str:
    if one.interval:
        return _with_interval(one.interval, "+")
    if one.gain is not None:
        return f"{one.gain:+.2f}".replace("-", "−")
    return GAP if one.baseline and not one.untested else ""


def _p_text(p: float | None) -> str:
    if p is None:
        return ""
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def _with_interval(value: Interval, sign: str = "") -> str:
    text = f"{value.mean:{sign}.2f} [{value.low:{sign}.1f}, {value.high:{sign}.1f}]"
    return text.replace("-", "−")


def subset_table(cells: Sequence[CellAnalysis]) -> Table | None:
    sizes = {name: size for one in cells for name, (_, size) in one.subsets.items()}
    rows = [
        [
            one.cell.name,
            *(figure_text(one.subsets[name][0]) if name in one.subsets else "" for name in sizes),
        ]
        for one in cells
        if one.subsets
    ]
    note = (
        "FarsTail's hard pairs are those that a model of the hypothesis alone, or of word "
        "overlap, gets wrong."
    )
    header = ["cell", *(f"{name}, n={size}" for name, size in sizes.items())]
    return Table("Easy and hard subsets", header, rows, note) if rows else None


def records(cells: Sequence[CellAnalysis]) -> tuple[list[str], list[list[Any]]]:
    """Every figure of every cell, unrounded."""
    header, rows = record_rows([one.result for one in cells])
    best, added = best_of_each_target(cells), []
    for cell in cells:
        figures = _comparison_figures(cell.on_target)
        figures |= {"best_on_dev": cell in best, "unlike": " ".join(cell.cell.unlike)}
        figures |= {name: score for name, (score, _) in cell.subsets.items()}
        for one in cell.comparisons:
            if not one.ours.on_target:
                own = {"test": one.ours.mean} | _comparison_figures(one)
                figures |= {f"{name} ({one.ours.setting})": x for name, x in own.items()}
        added.append(figures)
    columns = list(dict.fromkeys(name for figures in added for name in figures))
    return header + columns, [
        [*row, *map(figures.get, columns)] for row, figures in zip(rows, added, strict=True)
    ]


def _comparison_figures(one: Comparison | None) -> dict[str, Any]:
    return {
        "test_low": one and one.ours.interval and one.ours.interval.low,
        "test_high": one and one.ours.interval and one.ours.interval.high,
        "baseline": one and one.baseline,
        "gain": one and one.gain,
        "gain_low": one and one.interval and one.interval.low,
        "gain_high": one and one.interval and one.interval.high,
        "p": one and one.p,
        "p_holm": one and one.adjusted_p,
        "verdict": one and one.verdict,
        "note": one and one.caveat,
    }
