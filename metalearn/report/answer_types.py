"""DROP's scores and errors by type of answer, with the languages side by side."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from metalearn.config.cells import cell_name
from metalearn.config.grid_settings import QuotedByType
from metalearn.formats import Table
from metalearn.report.comparison import CellAnalysis
from metalearn.runs.manifest import Manifest
from metalearn.tasks.drop.kind import ERRORS
from metalearn.tasks.drop.reader import ANSWER_TYPES

Scores = dict[str, Any]
Models = dict[str, dict[str, list[Scores]]]
"""By model and task, each seed's scores on the test set."""

_METRICS = {
    "official": (
        "The official metric reads every language as English: 3,5 equals 35, and Chinese has no "
        "words."
    ),
    "aware": "The language-aware metric compares numbers by value, and Chinese by character.",
}
_ERRORS = (
    "Wrong answers, as a mean over seeds. Cut off: no window holds the derivation. Out of reach: "
    "the model's heads "
    "cannot express the answer. Another type: text where a number was asked, or the reverse."
)


def answer_type_tables(grids: Sequence[Manifest], cells: Sequence[CellAnalysis]) -> list[Table]:
    if not (models := _models(cells)):
        return []
    tasks = list(dict.fromkeys(task for by_task in models.values() for task in by_task))
    targets = [one.cell.facts.target for one in cells]
    tasks.sort(key=lambda task: targets.index(task) if task in targets else len(targets))

    caution = " ".join(dict.fromkeys(grid.note for grid in grids))

    def table(
        title: str,
        note: str,
        text: Callable[[list[Scores]], str],
        quoted: Sequence[QuotedByType] = (),
    ) -> Table:
        rows = []
        for kind in ("all", *ANSWER_TYPES):
            for name, by_task in models.items():
                seeds = [[_of_type(one, kind) for one in by_task.get(task, [])] for task in tasks]
                rows.append(
                    [
                        kind,
                        name,
                        *(text(scores) if scores and scores[0] else "" for scores in seeds),
                    ]
                )
            for one in quoted:
                figures = [one.figures.get(task, {}).get(kind) for task in tasks]
                rows.append([kind, one.name, *(_pair(*pair) if pair else "" for pair in figures)])
        return Table(title, ["answer", "cell", *tasks], [row for row in rows if any(row[2:])], note)

    def scores(title: str, metric: str, quoted: Sequence[QuotedByType] = ()) -> Table:
        def text(seeds: list[Scores]) -> str:
            means = (
                statistics.fmean(one[f"{metric}_{name}"] for one in seeds) for name in ("em", "f1")
            )
            return f"{_pair(*means)} ({seeds[0]['n']})"

        note = (
            f"EM / F1 on test, and the number of questions. {_METRICS[metric]} "
            f"{caution if quoted else ''}"
        )
        return table(title, note.strip(), text, quoted)

    return [
        scores(
            "By answer type: official metric",
            "official",
            [one for grid in grids for one in grid.quoted_by_type],
        ),
        scores("By answer type: language-aware metric", "aware"),
        table("Errors by type and language", _ERRORS, _errors),
    ]


def _models(cells: Sequence[CellAnalysis]) -> Models:
    """Group the cells that share their stages, and name each group by its common labels."""
    sharing: dict[tuple[str, ...], list[CellAnalysis]] = {}
    for one in cells:
        sharing.setdefault(tuple(one.cell.models), []).append(one)
    models: Models = {}
    for first, *others in sharing.values():
        labels = {
            axis: label
            for axis, label in first.cell.labels.items()
            if all(o.cell.labels.get(axis) == label for o in others)
        }
        name = cell_name(labels) if labels and cell_name(labels) not in models else first.cell.name
        tests = {
            (model.name, evaluation.task): evaluation.scores["test"]
            for one in (first, *others)
            for model in one.result.models
            for evaluation in model.evaluations
            if not evaluation.shots and "by_type" in evaluation.scores.get("test", {})
        }
        for (_, task), scores in tests.items():
            models.setdefault(name, {}).setdefault(task, []).append(scores)
    return models


def _of_type(scores: Scores, kind: str) -> Scores:
    return scores if kind == "all" else scores["by_type"].get(kind, {})


def _pair(em: float, f1: float) -> str:
    return f"{em:.2f} / {f1:.2f}"


def _errors(seeds: list[Scores]) -> str:
    counts = {
        error: round(statistics.fmean(one["errors"].get(error, 0) for one in seeds), 1)
        for error in ERRORS
    }
    parts = ", ".join(f"{count:g} {error}" for error, count in counts.items() if count)
    total = f"{sum(counts.values()):g} of {seeds[0]['n']}"
    return f"{total}: {parts}" if parts else total
