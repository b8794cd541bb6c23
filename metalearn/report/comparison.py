"""Each cell's test score with its uncertainty, and against its non-episodic baseline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from metalearn.report.statistics import Estimate, estimate, holm
from metalearn.report.tables import CellResult, cell_results
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import CellRecord, Manifest
from metalearn.tasks import task_kind

_SAME_IN_A_BASELINE = ("model", "target", "kind", "zero_shot", "examples_per_class")


@dataclass(eq=False)
class CellAnalysis:
    result: CellResult
    folders: list[StageFolder]
    """Its finished seeds."""
    scores: np.ndarray | None = None
    """[seed, test row], from 0 to 1."""
    test_set: Any = None
    """Equal for cells that were scored on the same rows."""
    subsets: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The score and the rows of each easy or hard subset."""
    interval: Estimate | None = None
    baseline: CellAnalysis | None = None
    gain: Estimate | None = None
    adjusted_p: float | None = None

    @property
    def cell(self) -> CellRecord:
        return self.result.cell


def findings(manifest: Manifest) -> list[CellAnalysis]:
    found = [_read(manifest, result) for result in cell_results(manifest)]
    candidates = [finding for finding in found if _is_non_episodic(finding.cell)]
    for finding in found:
        baseline = finding.baseline = _baseline(finding, candidates)
        if baseline and finding.scores is not None and finding.test_set == baseline.test_set:
            finding.gain = estimate(finding.scores, baseline.scores)
    tested = [(finding, finding.gain.p) for finding in found if finding.gain]
    for (finding, _), adjusted in zip(tested, holm([p for _, p in tested]), strict=True):
        finding.adjusted_p = adjusted
    return found


def best_on_dev(found: Sequence[CellAnalysis]) -> CellAnalysis | None:
    return max(
        (one for one in found if one.result.dev is not None),
        key=lambda one: one.result.dev or 0,
        default=None,
    )


def best_of_each_target(found: Sequence[CellAnalysis]) -> list[CellAnalysis]:
    targets = dict.fromkeys(one.cell.facts["target"] for one in found)
    best = (
        best_on_dev([one for one in found if one.cell.facts["target"] == target])
        for target in targets
    )
    return list(filter(None, best))


def _read(manifest: Manifest, result: CellResult) -> CellAnalysis:
    folders = [
        folder for name in result.cell.stages if (folder := StageFolder(manifest.out, name)).done
    ]
    finding = CellAnalysis(result, folders)
    if result.test is None:
        return finding
    summary = (
        folders[0].result() | result.cell.facts
    )  # a stage that several targets share has none of its own
    kind, by_seed = task_kind(summary["kind"]), []
    for folder in folders:
        records = folder.predictions(summary["target"], "test")
        by_seed.append(
            [
                kind.judge(one["prediction"], one["gold"], summary["language"])[kind.metric]
                for one in records
            ]
        )
    finding.scores, finding.test_set = (
        np.array(by_seed),
        hash(str([(one["row"], one["gold"]) for one in records])),
    )
    finding.interval = estimate(finding.scores)
    for bias in records[0].get("hard", {}):
        hard = np.array([one.get("hard", {}).get(bias, False) for one in records])
        for name, members in ((f"easy ({bias})", ~hard), (f"hard ({bias})", hard)):
            if members.any():
                finding.subsets[name] = (
                    100 * float(finding.scores[:, members].mean()),
                    int(members.sum()),
                )
    return finding


def _is_non_episodic(cell: CellRecord) -> bool:
    return {cell.facts["method"], cell.facts["finetune"]} <= {"supervised", "none"}


def _baseline(finding: CellAnalysis, candidates: Sequence[CellAnalysis]) -> CellAnalysis | None:
    """Plain transfer from the same tasks or, failing that or for plain transfer itself, no transfer.

    It must have the same model, target and labelled examples, and be zero-shot if the cell is.
    """
    cell, facts = finding.cell, finding.cell.facts
    alike = [
        other
        for other in candidates
        if all(other.cell.facts.get(key) == facts.get(key) for key in _SAME_IN_A_BASELINE)
    ]
    transfer = [
        other
        for other in alike
        if other.cell.facts["tasks"] == facts["tasks"] and not _is_non_episodic(cell)
    ]
    alone = [
        other
        for other in alike
        if other.cell.facts["method"] == "none" and facts["method"] != "none"
    ]

    def nearness(other: CellAnalysis) -> tuple[int, float]:
        return len(cell.labels.items() & other.cell.labels.items()), other.result.dev or 0

    return max(transfer or alone, key=nearness, default=None)
