"""The sentences that a report opens with."""

from collections.abc import Sequence

from metalearn.formats import figure_text
from metalearn.report.comparison import CellAnalysis
from metalearn.report.tables import stale_text
from metalearn.report.verdicts import Comparison
from metalearn.runs.best import is_measured

_MEANINGS = {
    "may be noise": "which may be noise",
    "better": "a gain beyond noise",
    "worse": "a loss beyond noise",
}


def summary_lines(cells: Sequence[CellAnalysis], bests: Sequence[CellAnalysis]) -> list[str]:
    finished = sum(one.result.is_finished for one in cells)
    lines = [f"{finished} of {len(cells)} cells have finished."]
    lines += filter(None, [stale_text([one.result for one in cells])])
    for best in bests:
        lines.append(_best_line(best))
        if best.on_target and best.on_target.gain is not None:
            lines.append(_gain_line(best.on_target))
    lines += _warnings([one for cell in cells for one in cell.comparisons])
    seen = []
    for cell in cells:
        evaluations = (one for model in cell.result.models for one in model.evaluations)
        seen.append(max((one.test_rows_in_training for one in evaluations), default=0))
    if any(seen):
        lines.append(
            f"In {sum(map(bool, seen))} cell(s), up to {max(seen):,} test rows are also in the "
            "training data."
        )
    return lines


def _best_line(best: CellAnalysis) -> str:
    target = best.cell.facts.target
    if target and not is_measured(best.result):
        line = (
            f"{target} has no dev set to choose on. The best guess is {best.cell.name}: cells "
            "that train on it come first, and then the dev scores on other tasks decide."
        )
    else:
        line = f"The best on dev is {best.cell.name}, with {figure_text(best.dev)}."
    if not best.on_target:
        return line
    test = best.on_target.ours
    line += f" On {best.result.test_rows:,} test rows it scores {test.mean:.2f}"
    if test.interval:
        line += f" (95% interval {test.interval.low:.1f} to {test.interval.high:.1f})"
    return f"{line}. Of the target it saw {best.result.saw}."


def _gain_line(one: Comparison) -> str:
    line = f"That is {one.gain:+.2f} against {one.baseline}"
    if one.verdict in _MEANINGS:
        return f"{line}, {_MEANINGS[one.verdict]}."
    return f"{line} ({one.verdict})."


def _warnings(comparisons: Sequence[Comparison]) -> list[str]:
    lines = []
    if count := sum(one.untested == "one seed" for one in comparisons):
        lines.append(
            f"{count} gain(s) rest on one seed, and get no verdict. To test them, give the grid "
            "the axis seed: [0, 1, 2]."
        )
    if count := sum(one.lacks_fair_baseline for one in comparisons):
        lines.append(
            f"{count} score(s) of meta-learning have no baseline in the grid with the same data, "
            "budget and fine-tuning."
        )
    return lines
