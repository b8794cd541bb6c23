"""Training one stage on every rank, and exporting its model."""

import gc
import logging
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor

from metalearn.config.settings import Runtime
from metalearn.data.corpus import Corpus
from metalearn.data.examples import reasons_text
from metalearn.engine.checkpoints import Progress
from metalearn.engine.loop import Loop
from metalearn.engine.scoring import Scorer
from metalearn.engine.signals import StopRequest
from metalearn.engine.task_source import Pools, SourceInputs
from metalearn.engine.world import World
from metalearn.files import digest, remove
from metalearn.model.export import export_adapter, export_weights
from metalearn.model.heads import output_layer_name
from metalearn.model.loading import load_model
from metalearn.model.network import Network, Weights
from metalearn.model.pretrained import read_description
from metalearn.model.tokenizer import export_tokenizer
from metalearn.training.assemble import assemble
from metalearn.training.provenance import record_start
from metalearn.training.stage import Stage

log = logging.getLogger(__name__)

_CACHE_FORMAT = 1


def train(
    stage: Stage, start: Path, folder: Path, runtime: Runtime, world: World, stop: StopRequest
) -> Progress:
    """Train from the model at `start`, or carry on from a checkpoint. Writes `folder`/model."""
    for name, task in stage.data.items():
        for split in task.splits:
            if left_out := task.left_out(split):
                log.info(
                    "%s: %s %s is used without %s", stage.name, name, split, reasons_text(left_out)
                )
    made_tasks = _made_tasks(stage, folder, runtime, world, stop)
    with assemble(stage, runtime, world, start, made_tasks) as training:
        scorer = training.scorer
        loop = Loop(training.method, scorer, folder, stage.name)
        if world.leads:
            record_start(stage, training, loop.progress.step, folder)
        dev_scores = partial(_dev_scores, stage, scorer) if stage.recipe.chosen_on else None
        weights = loop.run(dev_scores, runtime.checkpoint, stop)
    progress = loop.progress
    del loop, training  # the export reuses the optimiser's memory
    gc.collect()  # DeepSpeed holds it in cycles
    if world.leads:
        export(stage, start, scorer.skeleton, weights, folder / "model", runtime.cache)
    else:
        for _ in weights.values():  # sharded ones are gathered, for which every rank must ask
            pass
    world.barrier()
    return progress


def export(
    stage: Stage,
    start: Path,
    network: Network,
    weights: Weights,
    folder: Path,
    cache: Path | None = None,
) -> None:
    """Write the trained weights, together with the heads that the starting model had."""
    remove(folder)
    recipe, description = stage.recipe, stage.describe(read_description(start).heads)
    lora = recipe.method_settings().lora
    hf_model = load_model(start, description.heads, recipe.dropout, recipe.seed, merge=not lora)
    trained: Iterable[tuple[str, Tensor]] = weights.items()
    if not any(head.labels for head in stage.heads):  # its classifier only filled the place
        unused = f"{output_layer_name(hf_model)}."
        trained = ((name, weight) for name, weight in trained if not name.startswith(unused))
    task = stage.exported
    hf_model.config.update({"task_kind": task.task.kind, "task_language": task.language})
    if lora:
        export_adapter(hf_model, start, lora, trained, description, folder, cache)
    else:
        export_weights(hf_model, start, network, trained, description, folder)
    export_tokenizer(start, task.kind.max_length(recipe), folder)


def _made_tasks(
    stage: Stage, folder: Path, runtime: Runtime, world: World, stop: StopRequest
) -> dict[str, Pools]:
    """The tasks of the stage's task source, as numbers in its training corpus."""
    recipe, helper, source = stage.recipe, stage.helper, stage.recipe.task_source()
    if source is None or helper is None:
        return {}
    stores = {name: stage.store(task, "train") for name, task in helper.data.items()}
    data = [
        [name, task.splits["train"].digest, digest(stores[name].rows.tolist())]
        for name, task in helper.data.items()
    ]
    key = digest([_CACHE_FORMAT, helper.digest, data, recipe.precision])
    inputs = SourceInputs(
        corpus=Corpus(stores),
        labels=next(iter(helper.data.values())).kind.labels,
        model=helper.folder,
        cache=runtime.cache / source.setting / key[:24],
        folder=folder,
        seed=recipe.seed,
        precision=recipe.precision,
        world=world,
        stop=stop,
    )
    training = stage.corpus(recipe.trained_on, "train")
    numbers = np.flatnonzero(np.isin(training.names, list(stores))[training.tasks])
    made = source.make_tasks(inputs)
    return {name: [numbers[pool] for pool in pools] for name, pools in made.items()}


def _dev_scores(stage: Stage, scorer: Scorer, weights: Weights) -> dict[str, float]:
    model, scores = scorer.of(weights), {}
    for name in stage.recipe.chosen_on:
        task, kind = stage.data[name], stage.data[name].kind
        records = kind.decode(model.outputs(stage.corpus([name], "dev"), kind), task.store("dev"))
        scores[name] = kind.scores(records, task.language)[kind.metric]
    return scores
