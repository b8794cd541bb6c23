"""The paper's measurements of a stage's representations, stored in its analysis.json."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
lazy import torch

from metalearn.config.settings import Runtime
from metalearn.data.corpus import Batch, Corpus
from metalearn.errors import UserError
from metalearn.model.adapter_folder import is_adapter
from metalearn.model.pretrained import find_model
from metalearn.paths import exists
from metalearn.records import Record, StoredRecord
from metalearn.report.similarity import StreamingCca, cosine_hausdorff, principal_plane
from metalearn.runs.folders import StageFolder
from metalearn.tasks.prepared import TaskData
lazy from metalearn.engine.scoring import over_batches
lazy from metalearn.engine.world import World, claim_device
lazy from metalearn.model.loading import load_model
lazy from metalearn.model.network import Network

log = logging.getLogger(__name__)

_POINTS_DRAWN = 500


class Confusion(Record):
    """Counts of a stage's own predictions, with a row for each gold label."""

    split: str
    labels: list[str]
    counts: list[list[int]]


class Analysis(StoredRecord):
    """What analysis.json holds. A measurement that could not be made is None."""

    FORMAT = 1

    rows: int
    pca: dict[str, list[list[float]]] | None = None
    hausdorff: float | None = None
    cca: list[float] | None = None
    confusion: Confusion | None = None


def stored_analysis(folder: StageFolder) -> Analysis | None:
    path = folder.path / "analysis.json"
    return Analysis.read(path) if exists(path) else None


def analyse(folder: StageFolder, rows: int) -> Analysis:
    """Measure a stage's representations in fp32, or return the stored measurements.

    It uses up to `rows` examples of the target and as many auxiliary ones, never from a test split.
    """
    stored, stage = stored_analysis(folder), folder.stage()
    before = folder.starting_model(Runtime().cache)
    if stored and stored.rows == rows and (stored.cca or not before):
        return stored
    target = stage.data.get(str(stage.recipe.target), stage.target_data)
    if target is None or not target.splits.keys() - {"test"}:
        raise UserError(f"{folder.name} has no target with dev or training rows to analyse")
    if not exists(folder.model):
        raise UserError(f"the model of {folder.name} was deleted, as its grid's keep_models asks")
    log.info("Analysing %s", folder.name)
    world = World(claim_device(), alone=True)
    network, targets = _network(folder.model, target, world), _sample([target], rows)
    found: dict[str, Any] = {"rows": rows, "confusion": _confusion(folder, target)}
    earlier = [one.stage() for one in folder.chain()[1:]] or [stage]
    trained = {name: task for one in earlier for name, task in one.data.items()}
    head, embeddings = target.kind.head_name, None
    if before:
        start = _network(before, target, world)
        found["cca"], embeddings = _cca_by_layer(start, network, targets, head, world)
    if auxiliary := [task for name, task in trained.items() if name != target.name]:
        others = _sample(auxiliary, rows)
        if embeddings is None:
            embeddings = _embed(network, targets, head, world)
        found |= _nearness(others, targets, [_embed(network, others, head, world), embeddings])
    analysis = Analysis(**found)
    analysis.write(folder.path / "analysis.json")
    return analysis


def _network(folder: Path, target: TaskData, world: World) -> Network:
    if is_adapter(folder):
        find_model(str(folder), Runtime().cache)  # which checks its base
    heads = [target.kind.own_head]
    return Network(load_model(folder, heads), heads).to(world.device).eval()


def _sample(tasks: list[TaskData], rows: int) -> Corpus:
    stores = {}
    for task in tasks:
        split = "dev" if "dev" in task.splits else task.training_splits[0]
        if not exists(task.splits[split].store):
            raise UserError(
                f"{task.name} is not in the cache any more. "
                "`metalearn data fetch` on the stage's config.yaml restores it"
            )
        stores[task.name] = task.store(split).at_most(max(1, rows // len(tasks)))
    return Corpus(stores)


def _embed(network: Network, corpus: Corpus, head: str, world: World) -> np.ndarray:
    return over_batches(lambda one: network(one, head)[0], corpus, np.arange(len(corpus)), world)


def _nearness(auxiliary: Corpus, target: Corpus, sets: list[np.ndarray]) -> dict[str, Any]:
    """`sets` has the embeddings of each of the two."""
    points = principal_plane(np.concatenate(sets))
    names = np.concatenate([np.array(corpus.names)[corpus.tasks] for corpus in (auxiliary, target)])
    pca = {
        name: points[names == name][:_POINTS_DRAWN].round(4).tolist()
        for name in auxiliary.names + target.names
    }
    return {"pca": pca, "hausdorff": cosine_hausdorff(*sets)}


def _cca_by_layer(
    before: Network, after: Network, corpus: Corpus, head: str, world: World
) -> tuple[list[float], np.ndarray]:
    """Run CCA over all tokens, since one row per pair would be too few for the layers' width.

    The same pass gives what `_embed` would.
    """
    layers: list[StreamingCca] = []

    def compare(batch: Batch) -> torch.Tensor:
        old, new = before.backbone.all_states(batch), after.backbone.all_states(batch)
        if not layers:
            layers.extend(StreamingCca(states.shape[1]) for states in old)
        for layer, first, second in zip(layers, old, new, strict=True):
            layer.add(first.cpu().numpy(), second.cpu().numpy())
        if after.reads_first_tokens(head):
            return after.classify(batch, head, new[-1])[0]
        return new[-1][batch.starts] if after.backbone.packs else after(batch, head)[0]

    embeddings = over_batches(compare, corpus, np.arange(len(corpus)), world)
    return [layer.mean_correlation() for layer in layers], embeddings


def _confusion(folder: StageFolder, target: TaskData) -> Confusion | None:
    scored, labels = folder.result().scores.get(target.name, {}), target.kind.labels
    split = next((split for split in ("test", "dev") if split in scored), None)
    if not labels or split is None:
        return None
    seen = Counter(
        (one["gold"], one["prediction"]) for one in folder.predictions(target.name, split)
    )
    counts = [[seen[gold, said] for said in labels] for gold in labels]
    return Confusion(split=split, labels=list(labels), counts=counts)
