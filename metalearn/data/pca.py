"""Principal component analysis, on more rows than fit in memory."""

from collections.abc import Callable, Iterable

import numpy as np

Chunks = Callable[[], Iterable[np.ndarray]]
"""Gives all the rows in order, a block at a time."""


def principal_axes(chunks: Chunks, variance: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and as columns the fewest axes (but two or more) that hold `variance` of it."""
    # Products are taken around a point near the mean, so that they stay accurate in fp32.
    origin = next(iter(chunks())).mean(0, dtype=np.float32)
    count, total, products = 0, np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
    for chunk in chunks():
        shifted = chunk - origin
        count += len(chunk)
        total += shifted.sum(0)
        products += shifted.T @ shifted
    spreads, axes = np.linalg.eigh(products - np.outer(total, total) / count)
    held = spreads[::-1].clip(min=0).cumsum()
    kept = max(2, int(np.searchsorted(held, variance * held[-1])) + 1)
    return (origin + total / count).astype(np.float32), axes[:, ::-1][:, :kept].astype(np.float32)
