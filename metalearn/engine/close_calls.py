"""Predicting as fp32 would, while most rows run only in a lower precision.

A row's margin is the gap between its top two logits. The row is a close call if the errors measured
on this model could close that gap, and then it runs again in fp32.
"""

from collections.abc import Callable

import numpy as np

LogitsOfRows = Callable[[np.ndarray], np.ndarray]
"""From the numbers of some rows, to their logits."""

# A close call's margin is under this many times the largest error seen. In int8, a rare row's
# error is ten times the usual one.
_SAFETY_IN_16_BITS, _SAFETY_IN_INT8 = 1.5, 3.0
_FIRST_CLOSE_CALLS = 32
_TRIAL_ROWS = 32
_EXPECTED_GROWTH = 1.5  # more rows will show larger errors, and so have more close calls


def settle(logits: np.ndarray, in_fp32: LogitsOfRows) -> np.ndarray:
    """Correct the close calls in `logits`, in place."""
    checks = _Checks(logits, in_fp32, _SAFETY_IN_16_BITS)
    checks.settle(np.arange(len(logits)), at_least=_FIRST_CLOSE_CALLS)
    return logits


def try_int8(
    rows: np.ndarray, in_int8: LogitsOfRows, in_fp32: LogitsOfRows, saving: float
) -> np.ndarray:
    """Every row's logits, in the order of their numbers. `rows` has those numbers, shuffled.

    The first few run in both precisions, and the rest in parts of growing size. Once close calls
    use up int8's `saving`, which is a share of fp32's time, all that is left runs only in fp32.
    """
    done = rows[:_TRIAL_ROWS]
    rough = in_int8(done)
    logits = np.zeros((len(rows), rough.shape[1]), rough.dtype)
    logits[done] = rough
    checks = _Checks(logits, in_fp32, _SAFETY_IN_INT8)
    checks.correct(done)
    while len(done) < len(rows):
        if _EXPECTED_GROWTH * checks.is_close(done).mean() > saving:
            logits[rows[len(done) :]] = in_fp32(rows[len(done) :])
            break
        part = rows[len(done) : 3 * len(done)]
        logits[part], done = in_int8(part), rows[: len(done) + len(part)]
        checks.settle(done, at_least=_FIRST_CLOSE_CALLS * len(done) // len(rows))
    return logits


class _Checks:
    """Corrects rows of `logits`, and learns from them how large an error can be."""

    def __init__(self, logits: np.ndarray, in_fp32: LogitsOfRows, safety: float) -> None:
        self._logits, self._in_fp32, self._safety = logits, in_fp32, safety
        self._is_exact = np.zeros(len(logits), bool)
        self._largest_error = 0.0

    def correct(self, rows: np.ndarray) -> None:
        exact = self._in_fp32(rows)
        errors = np.ptp(exact - self._logits[rows], axis=1)  # in the gap between any two logits
        self._largest_error = max(self._largest_error, errors.max())
        self._logits[rows], self._is_exact[rows] = exact, True

    def is_close(self, rows: np.ndarray) -> np.ndarray:
        return self._margins(rows) <= self._safety * self._largest_error

    def settle(self, rows: np.ndarray, at_least: int) -> None:
        """Correct the closest of `rows`, until none that is left is a close call."""
        closest = rows[np.argsort(self._margins(rows), kind="stable")]
        while True:
            doubtful = self.is_close(closest)
            doubtful[:at_least] = True
            doubtful &= ~self._is_exact[closest]
            if not doubtful.any():
                return
            self.correct(closest[doubtful])

    def _margins(self, rows: np.ndarray) -> np.ndarray:
        return np.ptp(np.sort(self._logits[rows])[:, -2:], axis=1)
