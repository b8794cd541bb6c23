"""Each cell's test score with its uncertainty, and against its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from metalearn.report.statistics import Estimate, estimate, holm
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import CellRecord
from metalearn.runs.results import CellResult
from metalearn.tasks import task_kind

_SAME_IN_A_BASELINE = {"model", "target", "kind", "zero_shot", "examples_per_class"}


@dataclass(eq=False)
class CellAnalysis:
    """A cell's result, with the statistics of its target's test rows."""

    result: CellResult
    scores: np.ndarray | None = None
    """[seed, test row], from 0 to 1."""
    test_set: Any = None
    """Equal for cells that were scored on the same rows."""
    subsets: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The score and the number of rows of each easy or hard subset."""
    interval: Estimate | None = None
    baseline: CellAnalysis | None = None
    gain: Estimate | None = None
    adjusted_p: float | None = None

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


def analyse_cells(results: Sequence[CellResult]) -> list[CellAnalysis]:
    cells = list(map(_read, results))
    by_name = {one.cell.name: one for one in cells}
    candidates = [one for one in cells if _is_non_episodic(one.cell)]
    for one in cells:
        named = one.cell.baseline
        baseline = one.baseline = by_name.get(named) if named else _usual_baseline(one, candidates)
        if baseline and one.scores is not None and one.test_set == baseline.test_set:
            one.gain = estimate(one.scores, baseline.scores)
    tested = [(one, one.gain.p) for one in cells if one.gain]
    for (one, _), adjusted in zip(tested, holm([p for _, p in tested]), strict=True):
        one.adjusted_p = adjusted
    return cells


def best_on_dev(cells: Sequence[CellAnalysis]) -> CellAnalysis | None:
    return max(
        (one for one in cells if one.dev is not None), key=lambda one: one.dev or 0, default=None
    )


def best_of_each_target(cells: Sequence[CellAnalysis]) -> list[CellAnalysis]:
    targets = dict.fromkeys(one.cell.facts.target for one in cells)
    best = (
        best_on_dev([one for one in cells if one.cell.facts.target == target]) for target in targets
    )
    return list(filter(None, best))


def _read(result: CellResult) -> CellAnalysis:
    analysis, by_seed = CellAnalysis(result), []
    if result.test is None:
        return analysis
    for model in result.models:
        if evaluation := model.on_task(result.cell.facts.target):
            kind = task_kind(evaluation.kind, evaluation.labels)
            records = model.folder(evaluation).predictions("test")
            judged = (
                kind.judge(one["prediction"], one["gold"], evaluation.language) for one in records
            )
            by_seed.append([figures[kind.metric] for figures in judged])
    analysis.scores = np.array(by_seed)
    analysis.test_set = hash(str([(one["row"], one["gold"]) for one in records]))
    analysis.interval = estimate(analysis.scores)
    for bias in records[0].get("hard", {}):
        hard = np.array([one.get("hard", {}).get(bias, False) for one in records])
        for name, members in ((f"easy ({bias})", ~hard), (f"hard ({bias})", hard)):
            if members.any():
                analysis.subsets[name] = (
                    100 * float(analysis.scores[:, members].mean()),
                    int(members.sum()),
                )
    return analysis


def _is_non_episodic(cell: CellRecord) -> bool:
    return {cell.facts.method, cell.facts.finetune} <= {"supervised", "none"}


def _usual_baseline(one: CellAnalysis, candidates: Sequence[CellAnalysis]) -> CellAnalysis | None:
    """Plain transfer from the same tasks. Failing that, or for plain transfer itself, no transfer.

    It must have the same model, target and labelled examples, and be zero-shot if the cell is.
    """
    cell, facts = one.cell, one.cell.facts
    required = facts.model_dump(include=_SAME_IN_A_BASELINE)
    alike = [
        other
        for other in candidates
        if other.cell.facts.model_dump(include=_SAME_IN_A_BASELINE) == required
    ]
    transfer = [
        other
        for other in alike
        if other.cell.facts.tasks == facts.tasks and not _is_non_episodic(cell)
    ]
    alone = [
        other for other in alike if other.cell.facts.method == "none" and facts.method != "none"
    ]

    def nearness(other: CellAnalysis) -> tuple[int, float]:
        return len(cell.labels.items() & other.cell.labels.items()), other.dev or 0

    return max(transfer or alone, key=nearness, default=None)
