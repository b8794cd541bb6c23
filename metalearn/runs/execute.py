"""Running one stage on every rank: train, score, export, publish."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from metalearn.config.settings import Runtime
from metalearn.data.examples import reasons_text
from metalearn.engine.checkpoints import Progress
from metalearn.engine.loop import Loop
from metalearn.engine.scoring import Scorer
from metalearn.engine.signals import StopRequest
from metalearn.engine.world import World
from metalearn.errors import Interrupted
from metalearn.training.clusters import find_clusters
from metalearn.runs.folders import FORMAT, StageFolder
from metalearn.training.provenance import record_start
from metalearn.training.recipe import Recipe
from metalearn.training.stage import Stage
from metalearn.training.assemble import assemble, starting_model
from metalearn.files import remove, write_json, write_text
from metalearn.runs.locks import Lock
from metalearn.model.export import export_tokenizer, export_weights
from metalearn.model.network import Weights
from metalearn.paths import exists

log = logging.getLogger(__name__)

Watched = Callable[[], AbstractContextManager[Any]]


def execute(stage: Stage, runtime: Runtime, world: World, stop: StopRequest, watched: Watched = nullcontext) -> None:
    """`watched` is entered for as long as this job works on the stage."""
    folder = StageFolder(runtime.out, stage.name)
    with _sole_runner(folder, world, stop):
        if world.on_leader(lambda: folder.done and exists(folder.model)):
            return
        with watched():
            _build(stage, runtime, world, stop, folder)
        world.barrier()


def _build(stage: Stage, runtime: Runtime, world: World, stop: StopRequest, folder: StageFolder) -> None:
    world.on_leader(lambda: folder.partial.mkdir(exist_ok=True))
    for task, split in stage.recipe.splits:
        if left_out := stage.left_out(task, split):
            log.info("%s: %s %s is used without %s", stage.name, task, split, reasons_text(left_out))
    clusters = find_clusters(stage, runtime, world, stop, folder.partial) if stage.embedder else None
    with assemble(stage, runtime, world, clusters) as training:
        scorer = training.scorer
        loop = Loop(training.method, scorer, folder.partial, stage.name)
        if world.leads:
            record_start(stage, training, loop.progress.step, folder.partial)
        dev_scores = partial(_dev_scores, stage, scorer) if stage.recipe.chosen_on else None
        weights = loop.run(dev_scores, runtime.checkpoint, stop)
    progress = loop.progress
    del loop, training  # scoring and export reuse the optimiser's memory
    scores = _final_scores(stage, scorer, weights, folder.partial if world.leads else None)
    if world.leads:
        model = folder.partial / "model"
        remove(model)
        hf_model = starting_model(stage, runtime)
        hf_model.config.update({"task_kind": stage.recipe.kind.name, "task_language": stage.recipe.language})
        export_weights(hf_model, scorer.skeleton, weights, stage.recipe.kind.head, model)
        export_tokenizer(stage.pretrained, stage.recipe.kind.max_length(stage.recipe), model)
        write_json(folder.partial / "result.json", _result(stage, progress, scores))
        folder.publish()


@contextmanager
def _sole_runner(folder: StageFolder, world: World, stop: StopRequest) -> Iterator[None]:
    """Wait for whichever other job is running this stage."""
    lock, announced = Lock(folder.lock), False
    try:
        while True:
            if world.any(bool(stop)):
                raise Interrupted(f"stopped before {folder.name} began")
            if world.on_leader(lock.try_to_take):
                break
            if not announced:
                log.info("%s: waiting for another job that is running it", folder.name)
                announced = True
            time.sleep(1)
        yield
    finally:
        lock.release()


def _dev_scores(stage: Stage, scorer: Scorer, weights: Weights) -> dict[str, float]:
    model, recipe, scores = scorer.of(weights), stage.recipe, {}
    for task in recipe.chosen_on:
        kind = recipe.kinds[task]
        records = kind.decode(model.outputs(stage.corpus([task], "dev"), kind), stage.store(task, "dev"))
        scores[task] = kind.scores(records, recipe.tasks[task].language)[kind.metric]
    return scores


def _final_scores(stage: Stage, scorer: Scorer, weights: Weights, folder: Path | None) -> dict[str, Any]:
    """Score every split, and write its predictions into `folder` on the one rank that is given it."""
    model, recipe = scorer.of(weights), stage.recipe
    scores: dict[str, Any] = {}
    for task, split in recipe.scored:
        log.info("%s: scoring %s %s", stage.name, task, split)
        kind = recipe.kinds[task]
        records = kind.decode(model.settled_outputs(stage.corpus([task], split), kind), stage.store(task, split))
        scores.setdefault(task, {})[split] = kind.scores(records, recipe.tasks[task].language)
        if folder is not None:
            lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            write_text(folder / "predictions" / f"{task}.{split}.jsonl", "".join(lines))
    return scores


def _result(stage: Stage, progress: Progress, scores: dict[str, Any]) -> dict[str, Any]:
    recipe = stage.recipe
    skipped = {f"{task}.{split}": stage.left_out(task, split) for task, split in recipe.splits}
    return {
        "format": FORMAT,
        "name": stage.name,
        "stage": recipe.role,
        "method": recipe.method,
        "parent": stage.parent,
        "target": recipe.target,
        "zero_shot": stage.is_zero_shot(recipe.target),
        "kind": recipe.kind.name,
        "language": recipe.tasks[recipe.target].language if recipe.target else None,
        "metric": recipe.kind.metric,
        "chosen_on": recipe.chosen_on,
        "steps": progress.step,
        "best_step": progress.best_step or progress.step,
        "training_seconds": round(progress.seconds, 1),
        "dev_score": _dev_score(recipe, scores),
        "scores": scores,
        "test_rows_in_training": stage.overlap,
        "skipped": {split: reasons for split, reasons in skipped.items() if reasons},
    }


def _dev_score(recipe: Recipe, scores: dict[str, Any]) -> float | None:
    """The one figure to compare models by: the mean over the dev sets that this one was chosen on."""
    figures = [scores[task]["dev"][recipe.kinds[task].metric] for task in recipe.chosen_on]
    return sum(figures) / len(figures) if figures else None
