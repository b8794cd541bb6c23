"""Timing the steps of a stage, through the same objects that train and score it."""

import resource
import statistics
import time
from typing import Any

import torch

from metalearn.config.settings import Runtime
from metalearn.engine.signals import StopRequest
from metalearn.engine.world import World
from metalearn.errors import Interrupted
from metalearn.experiments.stage import Stage
from metalearn.experiments.training import assemble


def measure(stage: Stage, runtime: Runtime, world: World, stop: StopRequest, scoring: bool) -> dict[str, Any]:
    """The median time of the stage's steps after the first. With `scoring`, a step scores the target's test rows."""
    seconds, pairs = [], []
    with assemble(stage, runtime, world) as training:
        method, scorer = training.method, training.scorer
        if scoring:
            model, corpus = scorer.of(method.model(scorer)), stage.corpus([str(stage.recipe.target)], "test")
        for step in range(method.steps):
            if world.any(bool(stop)):
                raise Interrupted("the benchmark was stopped")
            began = time.perf_counter()
            if scoring:
                pairs.append(len(model.outputs(corpus, stage.recipe.kind)))
            else:
                method.step(step)
                pairs.append(int(method.learner.take_totals()["pairs"]))  # waits for the device and all ranks
            seconds.append(time.perf_counter() - began)
    peaks = torch.zeros(world.size)
    peaks[world.rank] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {
        "seconds_per_step": round(statistics.median(seconds[1:]), 4),
        "pairs_per_step": sum(pairs) // len(pairs),
        "peak_rss_gib": round(float(world.sum(peaks).max()), 1),
        "device": world.device.type,
        "precision": str(training.dtype).removeprefix("torch."),
        "ranks": world.size,
    }
