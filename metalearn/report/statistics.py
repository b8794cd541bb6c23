"""Telling a gain from noise. The noise has two sources: which rows are in the test set, and the seed."""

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
    """The mean of `scores`, or its gain over `baseline` paired by row. Both are [seed, row], from 0 to 1."""
    runs = [scores] if baseline is None else [scores, baseline]
    by_row = scores.mean(0) - (0 if baseline is None else baseline.mean(0))
    samples = [sample for sample in (by_row, *(run.mean(1) for run in runs)) if len(sample) > 1]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    mean, error = by_row.mean(), np.sqrt(variances.sum())
    if error == 0:
        return Estimate(100 * mean, 100 * mean, 100 * mean, p=float(mean == 0 or not samples))
    freedom = error**4 / np.sum(variances**2 / [len(sample) - 1 for sample in samples])  # Welch and Satterthwaite
    margin = stats.t.ppf(0.975, freedom) * error
    low, high = np.clip([mean - margin, mean + margin], 0 if baseline is None else -1, 1)
    return Estimate(100 * mean, 100 * low, 100 * high, float(2 * stats.t.sf(abs(mean) / error, freedom)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them all stays at the nominal level."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[np.argsort(order)].tolist()
