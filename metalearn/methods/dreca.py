"""DReCa (Murty et al. 2021): split each label into K clusters, and take every choice of one per label as a task."""

import itertools
from collections.abc import Callable, Iterable
from typing import Annotated

import numpy as np
from pydantic import Field
lazy from sklearn.cluster import KMeans
lazy from torch import Tensor

from metalearn.config.settings import Settings
from metalearn.data.corpus import Batch
lazy from metalearn.model.network import Network
lazy from metalearn.model.transfer import to_device

Chunks = Callable[[], Iterable[np.ndarray]]
"""Gives the embeddings in order, a block of rows at a time: they may not fit in memory together."""


class DrecaSettings(Settings):
    clusters: Annotated[int, Field(ge=2, le=16)] = 2
    """Clusters in each label. Three labels give this number cubed of tasks."""
    model: str | None = None
    """The encoder that embeds the pairs. The default is the experiment's `model`."""
    variance: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The share of the variance that PCA keeps."""


def embed_pairs(network: Network, batch: Batch) -> Tensor:
    """[first token; mean of the premise; mean of the hypothesis].

    XLM-R has no token types, so the sentences are told apart by the separator, which is each pair's last token.
    """
    states, ends = network.states(batch)[-1].float(), batch.lengths.cumsum()
    starts, owners = batch.starts, np.repeat(np.arange(len(ends)), batch.lengths)
    is_separator = batch.ids == batch.ids[ends - 1][owners]
    seen = is_separator.cumsum()
    parts = np.where(seen > (seen - is_separator)[starts][owners], 2, 1)
    parts[is_separator], parts[starts] = 3, 0
    slots = to_device(owners * 4 + parts, states.device)
    means = states.new_zeros(4 * len(ends), states.shape[1])
    means.scatter_reduce_(0, slots[:, None].expand_as(states), states, "mean", include_self=False)
    return means.view(len(ends), 4, -1)[:, :3].flatten(1)


def principal_axes(chunks: Chunks, variance: float) -> tuple[np.ndarray, np.ndarray]:
    """The mean, and as columns the fewest axes that hold `variance` of the spread."""
    origin = next(iter(chunks())).mean(
        0, dtype=np.float32
    )  # near the mean, so that fp32 products stay accurate
    count, total, products = 0, np.zeros(len(origin)), np.zeros((len(origin), len(origin)))
    for chunk in chunks():
        shifted = chunk - origin
        count, total, products = (
            count + len(chunk),
            total + shifted.sum(0),
            products + shifted.T @ shifted,
        )
    spreads, axes = np.linalg.eigh(products - np.outer(total, total) / count)
    kept = (
        np.searchsorted(spreads[::-1].clip(min=0).cumsum(), variance * spreads.clip(min=0).sum())
        + 1
    )
    return (origin + total / count).astype(np.float32), axes[:, ::-1][:, :kept].astype(np.float32)


def cluster(
    chunks: Chunks, labels: np.ndarray, settings: DrecaSettings, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each example's cluster within its label, the largest being 0, and its distance from that cluster's centre."""
    mean, axes = principal_axes(chunks, settings.variance)
    clusters, distances = np.zeros(len(labels), int), np.zeros(len(labels), np.float32)
    for label in np.unique(labels):  # one at a time, which bounds memory
        members = labels == label
        points = _project(chunks, members, mean, axes)
        to_centres = KMeans(
            settings.clusters, n_init=3, random_state=seed % 2**32, copy_x=False
        ).fit_transform(points)
        nearest = to_centres.argmin(1)
        by_size = np.argsort(-np.bincount(nearest, minlength=settings.clusters), kind="stable")
        clusters[members], distances[members] = np.argsort(by_size)[nearest], to_centres.min(1)
        del points
    return clusters, distances


def _project(chunks: Chunks, wanted: np.ndarray, mean: np.ndarray, axes: np.ndarray) -> np.ndarray:
    points, read, written = np.empty((wanted.sum(), axes.shape[1]), np.float32), 0, 0
    for chunk in chunks():
        rows = chunk[wanted[read : read + len(chunk)]]
        points[written : written + len(rows)] = (rows - mean) @ axes
        read, written = read + len(chunk), written + len(rows)
    return points


def dreca_tasks(
    labels: np.ndarray, clusters: np.ndarray, classes: int, count: int
) -> dict[str, list[np.ndarray]]:
    """Each DReCa task's examples, by label."""
    pools = [
        [np.flatnonzero((labels == label) & (clusters == k)) for k in range(count)]
        for label in range(classes)
    ]
    return {
        "dreca-" + "-".join(map(str, choice)): [pools[label][k] for label, k in enumerate(choice)]
        for choice in itertools.product(range(count), repeat=classes)
    }
