"""The paper's measurements of a stage's representations. They are kept in its folder, as analysis.json."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch

from metalearn.data.corpus import Corpus
from metalearn.engine.scoring import batches, over_batches
from metalearn.engine.world import World, claim_device
from metalearn.errors import UserError
from metalearn.files import read_versioned, write_json
from metalearn.model.loading import HEAD_MODULES, load_model
from metalearn.model.network import Network
from metalearn.paths import exists
from metalearn.report.similarity import StreamingCca, cosine_hausdorff, principal_plane
from metalearn.runs.folders import FORMAT, StageFolder
from metalearn.tasks.nli import NLI
from metalearn.training.stage import Stage

log = logging.getLogger(__name__)

_POINTS_DRAWN = 500


def stored_analysis(folder: StageFolder) -> dict[str, Any] | None:
    path = folder.path / "analysis.json"
    return read_versioned(path, FORMAT) if exists(path) else None


def analyse(folder: StageFolder, rows: int) -> dict[str, Any]:
    """On up to `rows` examples of the target and as many of the auxiliary tasks, in fp32, and never on test text."""
    stored, stage = stored_analysis(folder), Stage.of(folder)
    before = StageFolder(folder.out, stage.parent).model if stage.parent else stage.pretrained
    if stored and stored["rows"] == rows and (stored["cca"] or not exists(before)):
        return stored
    recipe, target = stage.recipe, stage.recipe.target
    if target is None or not stage.data.get(target, {}).keys() - {"test"}:
        raise UserError(f"{folder.name} has no target with dev or training rows to analyse")
    if not exists(folder.model):
        raise UserError(f"the model of {folder.name} was deleted, as its grid's keep_models asks")
    log.info("Analysing %s", folder.name)
    world = World(claim_device(), alone=True)
    network, targets = _network(folder.model, world), _sample(stage, [target], rows)
    analysis: dict[str, Any] = {
        "format": FORMAT,
        "rows": rows,
        "pca": None,
        "hausdorff": None,
        "cca": None,
    }
    first = Stage.of(StageFolder(folder.out, stage.parent)) if stage.parent else stage
    if auxiliary := [task for task in first.recipe.trained_on if task != target]:
        analysis |= _nearness(
            network, _sample(first, auxiliary, rows), targets, recipe.kind.head, world
        )
    if exists(before):
        analysis["cca"] = _cca_by_layer(_network(before, world), network, targets, world)
    analysis["confusion"] = _confusion(folder, stage)
    write_json(folder.path / "analysis.json", analysis)
    return analysis


def _network(folder: Path, world: World) -> Network:
    return (
        Network(load_model(folder, NLI.labels, dropout=0.0, seed=0, heads=HEAD_MODULES))
        .to(world.device)
        .eval()
    )


def _sample(stage: Stage, tasks: list[str], rows: int) -> Corpus:
    splits = {task: "dev" if "dev" in stage.data[task] else "train" for task in tasks}
    for task, split in splits.items():
        if not exists(stage.data[task][split].store):
            raise UserError(
                f"{task} is not in the cache any more. `metalearn data fetch` on the stage's config.yaml restores it"
            )
    return Corpus(
        {
            task: stage.store(task, split).at_most(max(1, rows // len(tasks)))
            for task, split in splits.items()
        }
    )


def _nearness(
    network: Network, auxiliary: Corpus, target: Corpus, head: str, world: World
) -> dict[str, Any]:
    sets = [
        over_batches(lambda batch: network(batch, head)[0], one, np.arange(len(one)), world)
        for one in (auxiliary, target)
    ]
    points = principal_plane(np.concatenate(sets))
    names = np.concatenate([np.array(corpus.names)[corpus.tasks] for corpus in (auxiliary, target)])
    pca = {
        name: points[names == name][:_POINTS_DRAWN].round(4).tolist()
        for name in auxiliary.names + target.names
    }
    return {"pca": pca, "hausdorff": cosine_hausdorff(*sets)}


@torch.no_grad()
def _cca_by_layer(before: Network, after: Network, corpus: Corpus, world: World) -> list[float]:
    """Over every token: with one row for each pair, there would be too few for the layers' width."""
    layers: list[StreamingCca] = []
    for examples in batches(corpus, np.arange(len(corpus)), world.device):
        batch = corpus.batch(examples)
        pairs = list(zip(before.states(batch), after.states(batch), strict=True))
        layers = layers or [StreamingCca(states.shape[1]) for states, _ in pairs]
        for layer, (old, new) in zip(layers, pairs, strict=True):
            layer.add(old.cpu().numpy(), new.cpu().numpy())
    return [layer.mean_correlation() for layer in layers]


def _confusion(folder: StageFolder, stage: Stage) -> dict[str, Any] | None:
    """Counts of the stage's own predictions, with a row for each gold label."""
    recipe, labels = stage.recipe, stage.recipe.kind.labels
    split = next(
        (split for split in ("test", "dev") if (recipe.target, split) in recipe.scored), None
    )
    if not labels or split is None:
        return None
    seen = Counter(
        (record["gold"], record["prediction"])
        for record in folder.predictions(str(recipe.target), split)
    )
    return {
        "split": split,
        "labels": labels,
        "counts": [[seen[gold, said] for said in labels] for gold in labels],
    }
