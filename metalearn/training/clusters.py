"""DReCa's embeddings and clusters for a stage: computed over all ranks, and cached for every stage that shares them."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from metalearn.config.settings import Runtime
from metalearn.data.corpus import Corpus
from metalearn.engine.scoring import over_batches
from metalearn.engine.signals import StopRequest
from metalearn.engine.world import World, resolve_precision
from metalearn.errors import Interrupted, UserError
from metalearn.files import digest, publishing, write_json
from metalearn.methods.dreca import DrecaSettings, cluster, embed_pairs
from metalearn.model.loading import load_model
from metalearn.model.network import Network
from metalearn.model.pretrained import load_tokenizer
from metalearn.paths import exists
from metalearn.runs.folders import FORMAT
from metalearn.tasks.nli import NLI
from metalearn.training.stage import Embedder, Stage

log = logging.getLogger(__name__)

_CHUNK, _TYPICAL = 16384, 3


def find_clusters(
    stage: Stage, runtime: Runtime, world: World, stop: StopRequest, folder: Path
) -> np.ndarray:
    """The cluster of each example of the stage's training corpus. Leaves their description in `folder`."""
    embedder, recipe = stage.embedder, stage.recipe
    assert embedder
    settings = DrecaSettings.model_validate(recipe.dreca)
    stores = {task: stage.store(task, "train", of=split) for task, split in embedder.data.items()}
    corpus = Corpus(stores)
    if min(NLI().class_sizes(corpus.classes).values()) < settings.clusters:
        raise UserError(
            f"DReCa cannot make {settings.clusters} clusters of a label with fewer examples"
        )
    data = [
        [task, split.digest, digest(stores[task].rows.tolist())]
        for task, split in embedder.data.items()
    ]
    embeddings = (
        runtime.cache / "dreca" / digest([FORMAT, embedder.digest, data, recipe.precision])[:24]
    )
    cached = (
        embeddings / f"clusters-{digest([settings.clusters, settings.variance, recipe.seed])[:12]}"
    )
    if not world.on_leader(lambda: exists(cached)):
        files = _embed(embedder, corpus, recipe.precision, embeddings, world, stop)
        world.on_leader(partial(_cluster, files, corpus, embedder, settings, recipe.seed, cached))

    def describe_and_load() -> np.ndarray:
        description = json.loads((cached / "dreca.json").read_bytes())
        write_json(folder / "dreca.json", description)
        sizes = ", ".join(
            f"{one['label']} {one['cluster']}: {one['size']:,}" for one in description["clusters"]
        )
        log.info(
            "%s: %d DReCa tasks, from the clusters %s", stage.name, description["tasks"], sizes
        )
        return np.load(cached / "clusters.npy")

    training = stage.corpus(recipe.trained_on, "train")
    clusters = np.full(len(training), -1)
    clusters[np.isin(training.names, corpus.names)[training.tasks]] = world.on_leader(
        describe_and_load
    )
    return clusters


def _embed(
    embedder: Embedder,
    corpus: Corpus,
    precision: str,
    folder: Path,
    world: World,
    stop: StopRequest,
) -> list[Path]:
    """Each chunk is a file of its own, so that a stopped job carries on where it was."""
    starts = {folder / f"{start:010}.npy": start for start in range(0, len(corpus), _CHUNK)}
    if missing := world.on_leader(lambda: [path for path in starts if not exists(path)]):
        hf_model = load_model(embedder.pretrained, NLI.labels, dropout=0.0, seed=0)
        weights = {name: parameter.detach() for name, parameter in hf_model.named_parameters()}
        network = Network(hf_model).with_weights(
            weights, resolve_precision(precision, world), world.device
        )
    for path in missing:
        if world.any(bool(stop)):
            raise Interrupted("Stopped while embedding for DReCa")
        examples = np.arange(starts[path], min(starts[path] + _CHUNK, len(corpus)))
        log.info(
            "DReCa: embedding pairs %s to %s of %s",
            *(f"{n:,}" for n in (examples[0] + 1, examples[-1] + 1, len(corpus))),
        )
        rows = over_batches(partial(embed_pairs, network), corpus, examples, world)
        if world.leads:
            with publishing(path) as scratch:
                np.save(scratch, rows.astype(np.float16))
    return list(starts)


def _cluster(
    files: list[Path],
    corpus: Corpus,
    embedder: Embedder,
    settings: DrecaSettings,
    seed: int,
    folder: Path,
) -> None:
    def chunks() -> Iterator[np.ndarray]:
        return (np.load(path).astype(np.float32) for path in files)

    log.info("DReCa: clustering")
    clusters, distances = cluster(chunks, corpus.classes, settings, seed)
    tokenizer = load_tokenizer(embedder.pretrained, embedder.digest)

    def pair(example: int) -> list[str]:
        ids = corpus.batch(np.array([example])).ids
        middle = np.argmax(ids == ids[-1])
        return [
            tokenizer.decode(part, skip_special_tokens=True).strip()
            for part in (ids[:middle], ids[middle:])
        ]

    def description(label: int, number: int) -> dict[str, Any]:
        members = np.flatnonzero((corpus.classes == label) & (clusters == number))
        by_task = np.bincount(corpus.tasks[members], minlength=len(corpus.names)).tolist()
        return {
            "label": NLI.labels[label],
            "cluster": number,
            "size": len(members),
            "by_task": dict(zip(corpus.names, by_task, strict=True)),
            "typical": [
                pair(example) for example in members[np.argsort(distances[members])[:_TYPICAL]]
            ],
        }

    listed = [
        description(label, number)
        for label in range(len(NLI.labels))
        for number in range(settings.clusters)
    ]
    with publishing(folder) as scratch:
        write_json(
            scratch / "dreca.json",
            {"format": FORMAT, "tasks": settings.clusters ** len(NLI.labels), "clusters": listed},
        )
        np.save(scratch / "clusters.npy", clusters)
