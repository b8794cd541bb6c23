"""Each model's scores by language and shot."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from metalearn.evaluation.records import OWN_HEAD
from metalearn.formats import Table
from metalearn.runs.results import CellResult, Spread

GAP = "…"
ByDraw = dict[int, float]
"""A score for each draw, as the mean over seeds."""


@dataclass(frozen=True)
class ShotTable:
    """One cell's scores for one metric and one way to adapt, on test or else on dev."""

    result: CellResult
    adapt: str
    metric: str
    scores: dict[str, dict[int, ByDraw]]
    """By task and shots. Each planned pair is there, and is empty until it has finished."""
    splits: dict[str, str]
    """The split that each task's scores are on."""
    seen: set[str]
    """The tasks whose score at 0 shots is not zero-shot."""
    also_saw: dict[str, str]
    """By task, what its figures saw of it besides their shots, if anything."""

    @property
    def title(self) -> str:
        return self.result.cell.name + ("" if self.adapt == OWN_HEAD else f", by {self.adapt}")

    @property
    def shots(self) -> list[int]:
        return sorted({shots for by_shots in self.scores.values() for shots in by_shots})

    def spread(self, task: str, shots: int) -> Spread | None:
        return Spread.of(list(self.scores[task].get(shots, {}).values()))

    def tasks_at(self, shots: int) -> list[str]:
        return [task for task, by_shots in self.scores.items() if shots in by_shots]

    def mean_by_draw(self, shots: int) -> ByDraw:
        """The mean over tasks, for each draw that all of them have finished."""
        columns = [self.scores[task][shots] for task in self.tasks_at(shots)]
        draws = set.intersection(*map(set, columns)) if columns else set()
        return {
            draw: statistics.fmean(column[draw] for column in columns) for draw in sorted(draws)
        }

    def means(self) -> dict[int, Spread]:
        spreads = {
            shots: Spread.of(list(self.mean_by_draw(shots).values())) for shots in self.shots
        }
        return {shots: spread for shots, spread in spreads.items() if spread}

    def gain(self, baseline: ShotTable, shots: int) -> Spread | None:
        """Return the gain over `baseline`, paired by draw because both saw the same rows."""
        scored = [
            {(task, one.splits[task]) for task in one.tasks_at(shots)} for one in (self, baseline)
        ]
        if scored[0] != scored[1]:
            return None
        ours, theirs = self.mean_by_draw(shots), baseline.mean_by_draw(shots)
        return Spread.of([ours[draw] - theirs[draw] for draw in ours if draw in theirs])


def shot_tables(results: Sequence[CellResult]) -> list[ShotTable]:
    """Return the tables of each cell that has `evaluate` and at least one result."""
    return [table for result in results if result.cell.evaluates for table in _tables_of(result)]


def readable_shot_tables(results: Sequence[CellResult]) -> list[Table]:
    tables = shot_tables(results)
    by_key = {(table.result.cell.name, table.adapt, table.metric): table for table in tables}
    return [
        _readable(one, by_key.get((str(one.result.cell.baseline), one.adapt, one.metric)))
        for one in tables
    ]


def comparison_table(tables: Sequence[ShotTable]) -> Table | None:
    """Every model's mean over tasks, side by side."""
    if len(tables) < 2:
        return None
    shots = sorted({count for table in tables for count in table.shots})
    rows = [
        [table.title, table.metric, *(_mean_text(table, count) for count in shots)]
        for table in tables
    ]
    note = "The mean over tasks in percent, ± its standard deviation over draws."
    return Table("Models by shot", ["cell", "metric", *map(shots_text, shots)], rows, note)


def shot_records(tables: Sequence[ShotTable]) -> tuple[list[str], list[list[Any]]]:
    """A header and rows for programs: a row for each cell and task, and a column for each shot."""
    shots = sorted({count for table in tables for count in table.shots})
    rows = []
    for table in tables:
        for task, split in table.splits.items():
            spreads = (table.spread(task, count) for count in shots)
            about = [table.result.cell.name, table.adapt, table.metric, task, split]
            rows.append([*about, *(spread and spread.mean for spread in spreads)])
    return ["cell", "adapt", "metric", "task", "split", *map(shots_text, shots)], rows


def _tables_of(result: CellResult) -> list[ShotTable]:
    by_seed = defaultdict[tuple[str, int, str], dict[int, list[float]]](lambda: defaultdict(list))
    metrics, splits, seen = {}, {}, set()
    also_saw = defaultdict[str, dict[str, str]](dict)
    for one in (one for model in result.models for one in model.evaluations):
        metrics[one.task], splits[one.task] = one.metric, "test" if "test" in one.scores else "dev"
        by_seed[one.task, one.shots, one.adapt][one.draw].append(one.figure(splits[one.task]))
        if not one.shots and not one.zero_shot:
            seen.add(one.task)
        if one.exposure and not one.exposure.is_nothing:
            also_saw[one.adapt][one.task] = one.exposure.text()
    tables = []
    for metric in dict.fromkeys(metrics.values()):
        # A task with nothing finished has no known metric yet, and is a gap in every table.
        planned = [one for one in result.planned if metrics.get(one.task, metric) == metric]
        for adapt in dict.fromkeys(one.adapt for one in planned if one.shots) or [OWN_HEAD]:
            scores: dict[str, dict[int, ByDraw]] = {}
            combinations = dict.fromkeys((one.task, one.shots, one.adapt) for one in planned)
            for task, shots, way in combinations:
                if way in (adapt, OWN_HEAD):
                    draws = by_seed.get((task, shots, way), {})
                    means = {draw: statistics.fmean(seeds) for draw, seeds in draws.items()}
                    scores.setdefault(task, {})[shots] = means
            on = {task: splits.get(task, "") for task in scores}
            besides = also_saw[OWN_HEAD] | also_saw[adapt]
            tables.append(ShotTable(result, adapt, metric, scores, on, seen, besides))
    return tables


def _readable(table: ShotTable, baseline: ShotTable | None) -> Table:
    rows = []
    for task, split in table.splits.items():
        cells = [_score_text(table, task, shots) for shots in table.shots]
        rows.append([task, split, *cells])
    if len(rows) > 1:
        rows.append(["mean", "", *(_mean_text(table, shots) for shots in table.shots)])
    if baseline:
        texts = [_gain_text(table.gain(baseline, shots)) for shots in table.shots]
        rows.append([f"gain over {baseline.result.cell.name}", "", *texts])
    draws = len({one.draw for one in table.result.planned})
    seeds = f"{len(table.result.models)} of {len(table.result.cell.models)} seed(s)"
    note = (
        f"{table.metric} in percent: the mean over {seeds} and {draws} draw(s), ± its standard "
        "deviation over draws."
    )
    if baseline:
        note += (
            " The gain is no test: the report's Gain or noise says whether it is more than "
            "chance, and whether the baseline is fair."
        )
    if table.seen & table.scores.keys():
        note += (
            " * is not zero-shot: the model was trained on such a task in that language, or on "
            "its rows."
        )
    header = ["task", "split", *map(shots_text, table.shots)]
    if table.also_saw.keys() & table.scores.keys():
        header.append("also saw")
        rows = [[*row, table.also_saw.get(row[0], "")] for row in rows]
    return Table(table.title, header, rows, note)


def _gain_text(gain: Spread | None) -> str:
    if gain is None:
        return ""
    sign = "+" if gain.mean >= 0 else ""
    return sign + gain.text(1).replace("-", "−")


def _score_text(table: ShotTable, task: str, shots: int) -> str:
    if (spread := table.spread(task, shots)) is None:
        return GAP if shots in table.scores[task] else ""
    return spread.text(1) + ("*" if not shots and task in table.seen else "")


def _mean_text(table: ShotTable, shots: int) -> str:
    if (spread := table.means().get(shots)) is None:
        return GAP if shots in table.shots else ""
    count, total = len(table.tasks_at(shots)), len(table.scores)
    return spread.text(1) + (f" ({count} of {total} tasks)" if count < total else "")


def shots_text(shots: int) -> str:
    return "1 shot" if shots == 1 else f"{shots} shots"
