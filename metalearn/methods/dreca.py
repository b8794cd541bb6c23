"""DReCa (Murty et al. 2021), a source of tasks for the episodic methods.

It splits each label into K clusters. Every choice of one cluster for each label is a task.
"""

import itertools
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field
lazy from sklearn.cluster import KMeans
lazy from torch import Tensor

from metalearn.config.settings import Settings
from metalearn.data.corpus import Batch
from metalearn.data.pca import Chunks, principal_axes
from metalearn.engine.task_source import Pools, SourceInputs, TaskSource
from metalearn.errors import Interrupted, UserError
from metalearn.files import digest, publishing
from metalearn.formats import Table
from metalearn.model.tokenizer import load_tokenizer
from metalearn.paths import exists
from metalearn.records import Record, StoredRecord
from metalearn.tasks.base import TaskKind, require_labels
lazy from metalearn.engine.scoring import Scorer
lazy from metalearn.engine.world import resolve_precision
lazy from metalearn.model.loading import load_model
lazy from metalearn.model.network import Network
lazy from metalearn.model.transfer import to_device

log = logging.getLogger(__name__)

_CHUNK, _TYPICAL, _MOST_TASKS = 16384, 3, 4096
_DESCRIPTION = "dreca.json"


class DrecaSettings(Settings):
    """The `dreca` section of an episodic stage."""

    clusters: Annotated[int, Field(ge=2, le=16)] = 2
    """Clusters in each label. There are this number to the power of the labels of tasks."""
    model: str | None = None
    """The encoder that embeds the pairs. The default is the experiment's `model`."""
    variance: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The share of the variance that PCA keeps."""


class Cluster(Record):
    """A summary of one cluster, for reports."""

    label: str
    cluster: int
    size: int
    by_task: dict[str, int]
    typical: list[list[str]]
    """The pairs nearest to its centre."""


class Clusters(StoredRecord):
    """What a stage's dreca.json holds."""

    FORMAT = 1
    tasks: int
    clusters: list[Cluster]


class Dreca(TaskSource):
    """Embeds the examples over all ranks, and clusters them. Both results are cached."""

    setting, title = "dreca", "DReCa"

    def __init__(self, settings: DrecaSettings) -> None:
        self._settings = settings

    def check_kinds(self, kinds: Mapping[str, TaskKind]) -> None:
        require_labels(kinds, self.title)
        if len({kind.head_name for kind in kinds.values()}) > 1:
            raise UserError("DReCa needs tasks that all have the same labels")
        labels = len(next(iter(kinds.values())).labels)
        if self._settings.clusters**labels > _MOST_TASKS:
            raise UserError(f"with {labels} labels, DReCa would make over {_MOST_TASKS:,} tasks")

    def make_tasks(self, inputs: SourceInputs) -> dict[str, Pools]:
        settings, world, classes = self._settings, inputs.world, inputs.corpus.classes
        if np.bincount(classes, minlength=len(inputs.labels)).min() < settings.clusters:
            raise UserError(
                f"DReCa cannot make {settings.clusters} clusters of a label with fewer examples"
            )
        key = digest([settings.clusters, settings.variance, inputs.seed])
        cached = inputs.cache / f"clusters-{key[:12]}"
        if not world.on_leader(lambda: exists(cached)):
            world.on_leader(partial(_write_clusters, _embed(inputs), inputs, settings, cached))
        clusters = world.on_leader(partial(_load_clusters, cached, inputs.folder))
        choices = itertools.product(range(settings.clusters), repeat=len(inputs.labels))
        pools = [
            [np.flatnonzero((classes == label) & (clusters == k)) for k in range(settings.clusters)]
            for label in range(len(inputs.labels))
        ]
        return {
            "dreca-" + "-".join(map(str, choice)): [
                pools[label][k] for label, k in enumerate(choice)
            ]
            for choice in choices
        }


def embed_pairs(network: Network, batch: Batch) -> Tensor:
    """[first token; mean of the premise; mean of the hypothesis].

    XLM-R has no token types, so the sentences are told apart by the separator, which is also each
    pair's last token.
    """
    states, ends = network.backbone.last_states(batch).float(), batch.lengths.cumsum()
    starts, owners = batch.starts, np.repeat(np.arange(len(ends)), batch.lengths)
    is_separator = batch.ids == batch.ids[ends - 1][owners]
    seen = is_separator.cumsum()
    parts = np.where(seen > (seen - is_separator)[starts][owners], 2, 1)
    parts[is_separator], parts[starts] = 3, 0
    slots = to_device(owners * 4 + parts, states.device)
    means = states.new_zeros(4 * len(ends), states.shape[1])
    means.scatter_reduce_(0, slots[:, None].expand_as(states), states, "mean", include_self=False)
    return means.view(len(ends), 4, -1)[:, :3].flatten(1)


def cluster(
    chunks: Chunks, labels: np.ndarray, settings: DrecaSettings, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each example's cluster within its label (0 is the largest), and its distance from it."""
    mean, axes = principal_axes(chunks, settings.variance)
    clusters, distances = np.zeros(len(labels), int), np.zeros(len(labels), np.float32)
    for label in np.unique(labels):  # one at a time, which bounds memory
        members = labels == label
        points = _project(chunks, members, mean, axes)
        k_means = KMeans(settings.clusters, n_init=3, random_state=seed % 2**32, copy_x=False)
        to_centres = k_means.fit_transform(points)
        nearest = to_centres.argmin(1)
        by_size = np.argsort(-np.bincount(nearest, minlength=settings.clusters), kind="stable")
        clusters[members], distances[members] = np.argsort(by_size)[nearest], to_centres.min(1)
        del points
    return clusters, distances


def cluster_table(stage_folders: list[Path]) -> Table | None:
    """The clusters of the first of these stages that has any."""
    for folder in stage_folders:
        if exists(folder / _DESCRIPTION):
            found, rows = Clusters.read(folder / _DESCRIPTION), []
            for one in found.clusters:
                first, *others = one.typical
                rows.append([one.label, str(one.cluster), f"{one.size:,}", *first])
                rows += [["", "", "", *pair] for pair in others]
            header = ["label", "cluster", "size", "premise", "hypothesis"]
            note = (
                f"{folder.name} drew from {found.tasks} tasks. "
                "Shown are the pairs nearest each cluster's centre."
            )
            return Table("DReCa's clusters", header, rows, note)
    return None


def _project(chunks: Chunks, wanted: np.ndarray, mean: np.ndarray, axes: np.ndarray) -> np.ndarray:
    points, read, written = np.empty((wanted.sum(), axes.shape[1]), np.float32), 0, 0
    for chunk in chunks():
        rows = chunk[wanted[read : read + len(chunk)]]
        points[written : written + len(rows)] = (rows - mean) @ axes
        read, written = read + len(chunk), written + len(rows)
    return points


def _embed(inputs: SourceInputs) -> list[Path]:
    """Each chunk of embeddings is a file of its own, so that a stopped job carries on."""
    corpus, world = inputs.corpus, inputs.world
    starts = {inputs.cache / f"{start:010}.npy": start for start in range(0, len(corpus), _CHUNK)}
    if missing := world.on_leader(lambda: [path for path in starts if not exists(path)]):
        network = Network(load_model(inputs.model, []), [])
        dtype = resolve_precision(inputs.precision, world)
        model = Scorer(network, world, dtype).of(network.weights())
    for path in missing:
        if world.any(bool(inputs.stop)):
            raise Interrupted("Stopped while embedding for DReCa")
        start, end = starts[path], min(starts[path] + _CHUNK, len(corpus))
        log.info(f"DReCa: embedding pairs {start + 1:,} to {end:,} of {len(corpus):,}")
        rows = model.run(embed_pairs, corpus, np.arange(start, end))
        if world.leads:
            with publishing(path) as scratch:
                np.save(scratch, rows.astype(np.float16))
    return list(starts)


def _write_clusters(
    files: list[Path], inputs: SourceInputs, settings: DrecaSettings, folder: Path
) -> None:
    def chunks() -> Iterator[np.ndarray]:
        return (np.load(path).astype(np.float32) for path in files)

    log.info("DReCa: clustering")
    corpus, tokenizer = inputs.corpus, load_tokenizer(inputs.model)
    clusters, distances = cluster(chunks, corpus.classes, settings, inputs.seed)

    def pair(example: int) -> list[str]:
        ids = corpus.batch(np.array([example])).ids
        parts = np.split(ids, [np.argmax(ids == ids[-1])])
        return [tokenizer.decode(part, skip_special_tokens=True).strip() for part in parts]

    described = []
    for label, number in itertools.product(range(len(inputs.labels)), range(settings.clusters)):
        members = np.flatnonzero((corpus.classes == label) & (clusters == number))
        by_task = np.bincount(corpus.tasks[members], minlength=len(corpus.names)).tolist()
        described.append(
            Cluster(
                label=inputs.labels[label],
                cluster=number,
                size=len(members),
                by_task=dict(zip(corpus.names, by_task, strict=True)),
                typical=list(map(pair, members[np.argsort(distances[members])[:_TYPICAL]])),
            )
        )
    with publishing(folder) as scratch:
        tasks = settings.clusters ** len(inputs.labels)
        Clusters(tasks=tasks, clusters=described).write(scratch / _DESCRIPTION)
        np.save(scratch / "clusters.npy", clusters)


def _load_clusters(cached: Path, stage_folder: Path) -> np.ndarray:
    found = Clusters.read(cached / _DESCRIPTION)
    found.write(stage_folder / _DESCRIPTION)
    sizes = ", ".join(f"{one.label} {one.cluster}: {one.size:,}" for one in found.clusters)
    log.info("%d DReCa tasks, from the clusters %s", found.tasks, sizes)
    return np.load(cached / "clusters.npy")
