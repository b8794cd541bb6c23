"""Each cell's scores with their uncertainty, and against their baselines."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from metalearn.report.measurements import measure
from metalearn.report.verdicts import Comparison, compare_all
from metalearn.runs.best import best_cell, best_cells
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import CellRecord
from metalearn.runs.results import CellResult


@dataclass(eq=False)
class CellAnalysis:
    """A cell's result, with its statistics."""

    result: CellResult
    comparisons: list[Comparison]
    """That of its target's test score, and one for each number of shots and way to adapt."""

    @property
    def on_target(self) -> Comparison | None:
        return next((one for one in self.comparisons if one.ours.on_target), None)

    @property
    def cell(self) -> CellRecord:
        return self.result.cell

    @property
    def dev(self) -> float | None:
        return self.result.dev.mean if self.result.dev else None

    @property
    def folders(self) -> list[StageFolder]:
        """The last stage of each finished seed."""
        return [model.stage_folder for model in self.result.models if model.stage]

    @functools.cached_property
    def subsets(self) -> dict[str, tuple[float, int]]:
        """The score and the number of rows of each easy or hard subset of the target's test set."""
        if not self.on_target:
            return {}
        ours, subsets = self.on_target.ours, {}
        (scores,) = ours.sample.by_row
        for bias, hard in ours.hard.items():
            for name, members in ((f"easy ({bias})", ~hard), (f"hard ({bias})", hard)):
                if members.any():
                    subsets[name] = 100 * float(scores[members].mean()), int(members.sum())
        return subsets


def analyse_cells(results: Sequence[CellResult]) -> list[CellAnalysis]:
    comparisons = compare_all([one for cell in results for one in measure(cell)], results)
    return [
        CellAnalysis(result, [one for one in comparisons if one.ours.result is result])
        for result in results
    ]


def best_on_dev(cells: Sequence[CellAnalysis]) -> CellAnalysis | None:
    best = best_cell([one.result for one in cells])
    return next((one for one in cells if one.result is best), None)


def best_of_each_target(cells: Sequence[CellAnalysis]) -> list[CellAnalysis]:
    bests = best_cells([one.result for one in cells])
    return [one for best in bests for one in cells if one.result is best]
