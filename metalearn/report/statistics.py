"""Confidence intervals and p-values that allow for noise from both test rows and seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Estimate:
    """A mean in percent, its 95% interval, and the two-sided p-value of its being zero."""

    mean: float
    low: float
    high: float
    p: float


def estimate(scores: np.ndarray, baseline: np.ndarray | None = None) -> Estimate:
    """Estimate the mean of `scores`, or its gain over `baseline` paired by row.

    Both are [seed, row] arrays of values from 0 to 1.
    """
    runs = [scores] if baseline is None else [scores, baseline]
    by_row = scores.mean(0) - (0 if baseline is None else baseline.mean(0))
    samples = [sample for sample in (by_row, *(run.mean(1) for run in runs)) if len(sample) > 1]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    mean, error = by_row.mean(), np.sqrt(variances.sum())
    freedom = max(1, len(by_row) - 1)
    if error:
        # The Welch-Satterthwaite degrees of freedom.
        freedom = error**4 / np.sum(variances**2 / [len(sample) - 1 for sample in samples])
    t = stats.t.ppf(0.975, freedom)
    p = 2 * stats.t.sf(abs(mean) / error, freedom) if error else mean == 0 or not samples
    centre, margin = mean, t * error
    if baseline is None:
        # Wilson's interval, which stays valid near 0 and 100%. Its sample size is the number of
        # rows that would give this standard error.
        shrink = t**2 / (mean * (1 - mean) / error**2 if error else len(by_row))
        centre = (mean + shrink / 2) / (1 + shrink)
        margin = np.sqrt(shrink * mean * (1 - mean) + shrink**2 / 4) / (1 + shrink)
    return Estimate(100 * mean, 100 * (centre - margin), 100 * (centre + margin), float(p))


def holm(p_values: Sequence[float]) -> list[float]:
    """Return Holm-adjusted p-values, which control the family-wise error rate."""
    order = np.argsort(p_values)
    scaled = np.array(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.maximum.accumulate(scaled).clip(max=1)
    return adjusted[np.argsort(order)].tolist()
