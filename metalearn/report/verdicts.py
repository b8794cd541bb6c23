"""Comparing each measurement with its baseline, and saying only what the runs can support."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from metalearn.report import baselines
from metalearn.report.measurements import Measurement
from metalearn.report.statistics import LEVEL, Interval, gain_interval, holm
from metalearn.runs.manifest import CellRecord
from metalearn.runs.results import CellResult


@dataclass(eq=False)
class Comparison:
    """A measurement against its baseline, as far as there is one."""

    ours: Measurement
    baseline: str | None = None
    """The baseline's name. It has no `gain` until it has finished."""
    gain: float | None = None
    interval: Interval | None = None
    p: float | None = None
    adjusted_p: float | None = None
    untested: str = ""
    """Why the gain has no interval and no p-value."""
    differences: list[str] = field(default_factory=list)
    """What makes the baseline unfair."""
    lacks_fair_baseline: bool = False
    """Whether it needs one, and the grid has none."""
    fair_instead: str | None = None
    """A fair baseline, where the grid names an unfair one."""

    @property
    def verdict(self) -> str:
        if self.untested:
            return f"no verdict: {self.untested}"
        if self.gain is None or self.adjusted_p is None:
            return ""
        if self.adjusted_p >= LEVEL:
            return "may be noise"
        if self.differences:
            return f"{'higher' if self.gain > 0 else 'lower'}, but not like for like"
        return "better" if self.gain > 0 else "worse"

    @property
    def caveat(self) -> str:
        parts = ["The grid has no fair baseline."] if self.lacks_fair_baseline else []
        if self.differences:
            parts.append(f"Differs in {'; '.join(self.differences)}.")
        if self.fair_instead:
            parts.append(f"A fair baseline is {self.fair_instead}.")
        if not self.ours.interval:
            parts.append("An interval needs its data files, which are gone or have changed.")
        return " ".join(parts)


def compare_all(
    measurements: Sequence[Measurement], results: Sequence[CellResult]
) -> list[Comparison]:
    """Return a comparison for each measurement. Their p-values are adjusted as one family."""
    unfinished = [result.cell for result in results if not result.is_finished]
    comparisons = [_with_its_baseline(one, measurements, unfinished) for one in measurements]
    tested = {one: one.p for one in comparisons if one.p is not None}
    for one, adjusted in zip(tested, holm(list(tested.values())), strict=True):
        one.adjusted_p = adjusted
    return comparisons


def _with_its_baseline(
    ours: Measurement, everything: Sequence[Measurement], unfinished: Sequence[CellRecord]
) -> Comparison:
    named = baselines.named_baseline(ours, everything)
    if not named and any(cell.name == ours.result.cell.baseline for cell in unfinished):
        return Comparison(ours, ours.result.cell.baseline)
    fairest = baselines.fairest_baseline(ours, everything)
    if not named and fairest and fairest.result.cell.baseline == ours.result.cell.name:
        return Comparison(ours)  # the two are compared the other way round
    theirs = named or fairest
    comparison = _compare(ours, theirs) if theirs else Comparison(ours)
    if theirs and not comparison.differences:
        return comparison
    if fairest and not baselines.differences(ours, fairest):
        comparison.fair_instead = _name(fairest, ours)
    elif baselines.uses_meta_learning(ours):
        # Fairness is read from finished stages, so it may be too soon to say that there is none.
        awaited = baselines.awaited_baseline(ours, everything, unfinished)
        comparison.lacks_fair_baseline = awaited is None
        has_same_tasks = theirs and theirs.result.cell.facts.tasks == ours.result.cell.facts.tasks
        if awaited and not (named or has_same_tasks):
            return Comparison(ours, awaited.name)
    return comparison


def _compare(ours: Measurement, theirs: Measurement) -> Comparison:
    found = Comparison(ours, _name(theirs, ours), differences=baselines.differences(ours, theirs))
    if ours.rows != theirs.rows:
        found.untested = "other rows"
        return found
    draws = min(ours.draws, theirs.draws)
    first, second = ours.sample.first_draws(draws), theirs.sample.first_draws(draws)
    found.gain = 100 * float(first.by_run.mean() - second.by_run.mean())
    found.untested = _missing_evidence(ours, theirs)
    if not found.untested:
        same_models = baselines.have_same_models(ours, theirs)
        found.interval, found.p = gain_interval(first, second, same_models)
    return found


def _missing_evidence(ours: Measurement, theirs: Measurement) -> str:
    """Name a source of noise in the gain that these runs cannot measure, if there is one."""
    both = ours, theirs
    # Draws and rows say nothing about the luck of training, unless both sides had the same luck.
    if not baselines.have_same_models(ours, theirs):
        if any(one.training.is_trained and len(one.models) < 2 for one in both):
            return "one seed"
        other_start = ours.training.start != theirs.training.start
        if other_start and any(one.training.starts_from_a_stage for one in both):
            return "one seed of the starting model"
    if ours.shots and min(ours.draws, theirs.draws) < 2:
        return "one draw"
    if not ours.shots and all(len(one.models) < 2 for one in both):
        return "one seed"
    if not ours.sample.clusters:
        return "data not found"
    return "one premise or passage" if ours.sample.cluster_count < 2 else ""


def _name(theirs: Measurement, ours: Measurement) -> str:
    way = "" if theirs.adapt == ours.adapt else f", by {theirs.adapt}"
    return theirs.result.cell.name + way
