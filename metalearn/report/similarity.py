"""Similarity of two sets of representations, without holding all pairs in memory."""

import numpy as np

from metalearn.data.pca import principal_axes

_BLOCK = 2048


def principal_plane(points: np.ndarray) -> np.ndarray:
    """The points on their first two principal components."""
    mean, axes = principal_axes(lambda: [points], variance=0)
    return (points - mean) @ axes


def cosine_hausdorff(first: np.ndarray, second: np.ndarray) -> float:
    """Eq. 7 and 8: the furthest that any point is from its nearest one in the other set."""
    first, second = (
        points / np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-12)
        for points in (first, second)
    )
    best_of_first, best_of_second = np.full(len(first), -1.0), np.full(len(second), -1.0)
    for rows in (slice(start, start + _BLOCK) for start in range(0, len(first), _BLOCK)):
        for columns in (slice(start, start + _BLOCK) for start in range(0, len(second), _BLOCK)):
            cosines = first[rows] @ second[columns].T
            best_of_first[rows] = np.maximum(best_of_first[rows], cosines.max(1))
            best_of_second[columns] = np.maximum(best_of_second[columns], cosines.max(0))
    return float(1 - min(best_of_first.min(), best_of_second.min()))


class StreamingCca:
    """Canonical correlations between two views of the same rows, from running sums alone."""

    def __init__(self, width: int) -> None:
        self._width, self._count = width, 0
        self._sums, self._products = np.zeros(2 * width), np.zeros((2 * width, 2 * width))

    def add(self, first: np.ndarray, second: np.ndarray) -> None:
        both = np.hstack([first, second]).astype(np.float64)
        self._count += len(both)
        self._sums += both.sum(0)
        self._products += both.T @ both

    def mean_correlation(self) -> float:
        covariance = self._products - np.outer(self._sums, self._sums) / self._count
        width = self._width
        first, second = _whitener(covariance[:width, :width]), _whitener(covariance[width:, width:])
        return float(
            np.linalg.svd(first.T @ covariance[:width, width:] @ second, compute_uv=False)
            .clip(max=1)
            .mean()
        )


def _whitener(covariance: np.ndarray) -> np.ndarray:
    """Return a whitening matrix that skips the constant direction left by layer normalisation."""
    spreads, axes = np.linalg.eigh(covariance)
    real = spreads > 1e-4 * np.median(spreads).clip(min=1e-8 * spreads.max())
    return axes[:, real] / np.sqrt(spreads[real])
