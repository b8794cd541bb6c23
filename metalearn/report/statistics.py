"""Intervals and p-values that allow for noise from test rows, seeds and support draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from scipy import optimize, special

LEVEL = 0.05
_SMALLEST_P = 1e-100
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Sample:
    """One cell's scores on some tasks, which count equally."""

    scores: list[np.ndarray]
    """For each task, [seed, draw, row] values from 0 to 1."""
    clusters: list[np.ndarray]
    """For each task, a number for each row, which rows with the same premise or passage share.

    Empty if that is not known, and then the sample can have no interval.
    """

    @property
    def by_run(self) -> np.ndarray:
        """[seed, draw] means over rows and tasks."""
        return np.mean([task.mean(2) for task in self.scores], 0)

    @property
    def by_row(self) -> list[np.ndarray]:
        return [task.mean((0, 1)) for task in self.scores]

    @property
    def cluster_count(self) -> int:
        """That of the task with the fewest."""
        return min(len(np.unique(task)) for task in self.clusters)

    def first_draws(self, count: int) -> Self:
        return replace(self, scores=[task[:, :count] for task in self.scores])


@dataclass(frozen=True)
class Interval:
    """A mean in percent, and its 95% interval."""

    mean: float
    low: float
    high: float


@dataclass(frozen=True)
class _Noise:
    """The standard error that one source adds to a mean, and its degrees of freedom."""

    error: float
    freedom: float


def score_interval(sample: Sample) -> Interval:
    """Return Wilson's interval, which stays valid near 0 and 100%."""
    by_run = sample.by_run
    mean = float(by_run.mean())
    if sample.cluster_count < 2:
        return Interval(100 * mean, 0, 100)
    rows = _over_rows(sample.by_row, sample.clusters)
    margin = _margin([rows, *_over(by_run.mean(1)), *_over(by_run.mean(0))], LEVEL)
    if margin > _ROUNDING:  # as if there were as many independent rows as give this margin
        shrink = margin**2 / (mean * (1 - mean))
    else:
        shrink = special.stdtrit(rows.freedom, LEVEL / 2) ** 2 / sample.cluster_count
    centre = (mean + shrink / 2) / (1 + shrink)
    margin = math.sqrt(shrink * mean * (1 - mean) + shrink**2 / 4) / (1 + shrink)
    return Interval(100 * mean, 100 * (centre - margin), 100 * (centre + margin))


def gain_interval(ours: Sample, baseline: Sample, same_models: bool) -> tuple[Interval, float]:
    """Return the gain over `baseline`, and the two-sided p-value of there being none.

    Rows and draws are paired, and so are seeds if both have the same models. A source of noise
    that was sampled only once is left out, so the caller must see that it does not matter.
    """
    first, second = ours.by_run, baseline.by_run
    mean = float(first.mean() - second.mean())
    by_row = [one - other for one, other in zip(ours.by_row, baseline.by_row, strict=True)]
    noises = [_over_rows(by_row, ours.clusters), *_over(first.mean(0) - second.mean(0))]
    if same_models:
        noises += _over((first - second).mean(1))
    else:
        noises += _over_seeds(first.mean(1), second.mean(1))
    margin = _margin(noises, LEVEL)
    if abs(mean) < _ROUNDING:
        p = 1.0
    elif margin < _ROUNDING:  # every cluster gains the same, which leaves the sign test
        p = 2.0 ** (1 - ours.cluster_count)
    else:
        p = _p_value(abs(mean), noises)
    return Interval(100 * mean, 100 * (mean - margin), 100 * (mean + margin)), p


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm-adjusted p-values, which control the family-wise error rate."""
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.maximum.accumulate(scaled).clip(max=1)
    return adjusted[np.argsort(order)].tolist()


def _over(values: np.ndarray) -> list[_Noise]:
    """The noise in the mean of independent values. One value shows none."""
    if len(values) < 2:
        return []
    return [_Noise(values.std(ddof=1) / math.sqrt(len(values)), len(values) - 1)]


def _over_seeds(ours: np.ndarray, theirs: np.ndarray) -> list[_Noise]:
    """Join two cells' seeds as Welch's test does, where that keeps its level."""
    noises = _over(ours) + _over(theirs)
    error = math.hypot(*(noise.error for noise in noises))
    if len(ours) != len(theirs) or len(ours) < 3 or error < _ROUNDING:
        return noises
    return [_Noise(error, error**4 / sum(noise.error**4 / noise.freedom for noise in noises))]


def _over_rows(values: Sequence[np.ndarray], clusters: Sequence[np.ndarray]) -> _Noise:
    """The cluster-robust noise in the mean over tasks.

    Tasks may be translations of one another, so their errors are not taken to cancel.
    """
    errors, freedoms = [], []
    for task, numbers in zip(values, clusters, strict=True):
        members = np.unique(numbers, return_inverse=True)[1]
        shares = np.bincount(members) / len(task)
        residuals = np.bincount(members, task - task.mean()) / len(task)
        # A large cluster pulls the mean towards itself, and a few large ones count as few.
        errors.append(math.sqrt(np.sum(residuals**2 / (1 - shares))))
        freedoms.append(max(1, 1 / np.sum(shares**2) - 1))
    return _Noise(float(np.mean(errors)), min(freedoms))


def _margin(noises: Sequence[_Noise], level: float) -> float:
    """Half an interval's width, with Student's t for each source's own degrees of freedom.

    One t for their sum would let thousands of rows vouch for two seeds that happen to agree.
    """
    return math.hypot(*(one.error * special.stdtrit(one.freedom, level / 2) for one in noises))


def _p_value(distance: float, noises: Sequence[_Noise]) -> float:
    """The level at which the interval just reaches zero."""

    def excess(log_level: float) -> float:
        return math.log1p(_margin(noises, math.exp(log_level)) / distance) - math.log(2)

    if excess(math.log(_SMALLEST_P)) < 0:
        return _SMALLEST_P
    return math.exp(optimize.brentq(excess, math.log(_SMALLEST_P), 0))
