"""Predicting as fp32 would, while most rows run only in a lower precision.

A row's margin is the gap between its top two logits. The row is a close call if the errors measured
on this model could close that gap, and then it runs again in fp32.
"""

from collections.abc import Callable

import numpy as np

LogitsOfRows = Callable[[np.ndarray], np.ndarray]
"""From the numbers of some rows, to their logits."""

_SAFETY_FACTOR = 1.5
_FIRST_CLOSE_CALLS = 32
_FEWEST_TRIED, _MOST_TRIED = 32, 256
_MORE_THAN_IN_TRIAL = 1.5  # a whole input has larger errors than its trial, and so more close calls


def settle(logits: np.ndarray, in_fp32: LogitsOfRows, largest_error: float = 0.0) -> np.ndarray:
    """Correct the closest calls in `logits`, until every margin left is well above any error seen.

    `largest_error` is the largest that has been seen already.
    """
    margins = _margins(logits)
    closest = np.argsort(margins, kind="stable")
    settled = 0
    while True:
        doubtful = max(_FIRST_CLOSE_CALLS, int(np.sum(margins <= _SAFETY_FACTOR * largest_error)))
        rows = closest[settled:doubtful]
        if not len(rows):
            return logits
        corrected = in_fp32(rows)
        largest_error = max(largest_error, _largest_error(logits[rows], corrected))
        logits[rows], settled = corrected, doubtful


def try_int8(
    rows: np.ndarray, in_int8: LogitsOfRows, in_fp32: LogitsOfRows, saving: float
) -> np.ndarray:
    """Every row's logits, in the order of their numbers. `rows` has those numbers, shuffled.

    The first few run in both precisions. If close calls would use up int8's `saving`, which is a
    share of fp32's time, the rest run only in fp32.
    """
    tried, rest = np.split(rows, [np.clip(len(rows) // 32, _FEWEST_TRIED, _MOST_TRIED)])
    exact = in_fp32(tried)
    error = _largest_error(in_int8(tried), exact)
    if _MORE_THAN_IN_TRIAL * np.mean(_margins(exact) <= _SAFETY_FACTOR * error) > saving:
        others = in_fp32(rest)
    else:
        others = settle(in_int8(rest), lambda places: in_fp32(rest[places]), error)
    return np.concatenate([exact, others])[np.argsort(rows)]


def _margins(logits: np.ndarray) -> np.ndarray:
    return np.ptp(np.sort(logits)[:, -2:], axis=1)


def _largest_error(rough: np.ndarray, exact: np.ndarray) -> float:
    """The most by which the gap between two logits of a row is off."""
    return float(np.ptp(exact - rough, axis=1).max())
