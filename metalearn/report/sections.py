"""A report's tables, as text that any format can set."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from metalearn.report.comparison import CellAnalysis, best_of_each_target
from metalearn.report.formats import figure_text
from metalearn.report.statistics import Estimate
from metalearn.report.tables import UNLIKE, caveat, record_rows, with_spread
from metalearn.runs.manifest import ENDINGS, Manifest, cell_name

BEST, GAP = "★", "…"
_CITATION = re.compile(r"(.*?)(?:, row (\d+))?")


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass
class _Line:
    number: int | None
    name: str
    ours: dict[str, str] = field(default_factory=dict)
    published: dict[str, str] = field(default_factory=dict)


def score_tables(manifest: Manifest, found: Sequence[CellAnalysis]) -> list[Table]:
    """In the paper's shape: a table for each one cited, with a column for each way that an experiment can end."""
    tables: dict[str, dict[str, _Line]] = {}

    def line(citation: str | None, name: str) -> _Line:
        title, number = _CITATION.fullmatch(citation or "Scores").groups()  # type: ignore[union-attr]
        return tables.setdefault(title, {}).setdefault(
            name, _Line(int(number) if number else None, name)
        )

    for quoted in manifest.quoted:
        line(quoted["citation"], f"{quoted['name']} (quoted)").published[ENDINGS[1]] = figure_text(
            quoted["figure"]
        )
    best = best_of_each_target(found)
    for finding in found:
        cell, column = finding.cell, finding.cell.ending
        labels = {axis: label for axis, label in cell.labels.items() if axis != "finetune"}
        entry = line(cell.citation, cell_name(labels) or manifest.name)
        if column in entry.ours:  # two kinds of fine-tuning that only their labels tell apart
            entry = line(cell.citation, cell.name)
        entry.ours[column] = _ours(finding) + f" {BEST}" * (finding in best)
        if cell.published is not None:
            entry.published[column] = figure_text(cell.published) + UNLIKE * bool(cell.unlike)
    note = (
        f"Test scores in percent: the mean over seeds ± their standard deviation. {BEST} marks each target's "
        f"best cell on dev, and {GAP} one that has not finished. {caveat(manifest)}"
    )
    return [_pivot(title, list(lines.values()), note.strip()) for title, lines in tables.items()]


def _ours(finding: CellAnalysis) -> str:
    result = finding.result
    if not result.seeds:
        return GAP
    on_dev = f"{with_spread(result.dev, result.dev_spread) or 'unscored'} (dev)"
    text = with_spread(result.test, result.test_spread) or on_dev
    return text + f" ({result.seeds} of {len(finding.cell.stages)} seeds)" * (
        result.seeds < len(finding.cell.stages)
    )


def _pivot(title: str, lines: list[_Line], note: str) -> Table:
    columns = [
        (ending, side)
        for ending in ENDINGS
        for side in ("ours", "published")
        if any(ending in getattr(line, side) for line in lines)
    ]
    numbered = any(line.number for line in lines)
    header = (
        ["row"] * numbered
        + ["cell"]
        + [ending if side == "ours" else "published" for ending, side in columns]
    )
    rows = [
        [str(line.number or "")] * numbered
        + [line.name]
        + [getattr(line, side).get(ending, "") for ending, side in columns]
        for line in sorted(lines, key=lambda line: line.number or 0)
    ]
    return Table(title, header, rows, note)


def gain_table(found: Sequence[CellAnalysis]) -> Table | None:
    rows = [
        [
            one.cell.name,
            figure_text(one.result.dev),
            _with_interval(one.interval),
            one.baseline.cell.name if one.baseline else "",
            _with_interval(one.gain, "+") if one.gain or not one.baseline else GAP,
            ""
            if one.adjusted_p is None
            else "< 0.001"
            if one.adjusted_p < 0.001
            else f"{one.adjusted_p:.3f}",
            verdict(one),
        ]
        for one in found
        if one.interval
    ]
    note = (
        "Brackets are 95% intervals. A baseline is non-episodic transfer from the same tasks or, failing that, no "
        "transfer. Gains are paired by test row, and p is Holm-adjusted over the whole table. With one seed, intervals "
        "and tests cover the choice of test rows and not the luck of training."
    )
    return (
        Table(
            "Gain or noise", ["cell", "dev", "test", "baseline", "gain", "p", "verdict"], rows, note
        )
        if rows
        else None
    )


def verdict(finding: CellAnalysis) -> str:
    if finding.gain is None or finding.adjusted_p is None:
        return ""
    return (
        "may be noise"
        if finding.adjusted_p >= 0.05
        else "better"
        if finding.gain.mean > 0
        else "worse"
    )


def _with_interval(value: Estimate | None, sign: str = "") -> str:
    return (
        f"{value.mean:{sign}.2f} [{value.low:{sign}.1f}, {value.high:{sign}.1f}]".replace("-", "−")
        if value
        else ""
    )


def subset_table(found: Sequence[CellAnalysis]) -> Table | None:
    sizes = {name: size for one in found for name, (_, size) in one.subsets.items()}
    rows = [
        [
            one.cell.name,
            *(figure_text(one.subsets[name][0]) if name in one.subsets else "" for name in sizes),
        ]
        for one in found
        if one.subsets
    ]
    note = "FarsTail's hard pairs are those that a model of the hypothesis alone, or of word overlap, gets wrong."
    header = ["cell", *(f"{name}, n={size}" for name, size in sizes.items())]
    return Table("Easy and hard subsets", header, rows, note) if rows else None


def records(found: Sequence[CellAnalysis]) -> tuple[list[str], list[list[Any]]]:
    """Every figure of every cell, unrounded."""
    header, rows = record_rows([one.result for one in found])
    subsets, best = (
        list({name: None for one in found for name in one.subsets}),
        best_of_each_target(found),
    )
    header += [
        "test_low",
        "test_high",
        "baseline",
        "gain",
        "gain_low",
        "gain_high",
        "p",
        "p_holm",
        "best_on_dev",
        "unlike",
    ]
    for row, one in zip(rows, found, strict=True):
        row += [one.interval.low, one.interval.high] if one.interval else [None] * 2
        row += [one.baseline and one.baseline.cell.name]
        row += [one.gain.mean, one.gain.low, one.gain.high, one.gain.p] if one.gain else [None] * 4
        row += [
            one.adjusted_p,
            one in best,
            " ".join(one.cell.unlike),
            *(one.subsets.get(name, [None])[0] for name in subsets),
        ]
    return header + subsets, rows
