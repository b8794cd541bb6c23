"""Timing the steps of a stage, through the same objects that train and score it."""

import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from metalearn.config.settings import Runtime
from metalearn.engine.signals import StopRequest
from metalearn.engine.world import World, resolve_precision
from metalearn.errors import Interrupted
from metalearn.evaluation.frozen import FrozenModel
from metalearn.model.pretrained import read_description
from metalearn.training.assemble import assemble
from metalearn.training.stage import Stage

Step = Callable[[int], dict[str, float]]
"""Takes the step with this number, waits for the device and all ranks, and counts its work."""


def time_training(
    stage: Stage, runtime: Runtime, world: World, stop: StopRequest
) -> dict[str, Any]:
    with assemble(stage, runtime, world) as training:
        method, mesh = training.method, training.method.engine.mesh
        figures = _timed(method.take_step, method.steps, stage, world, stop)
    return figures | {"delta_bytes_per_step": mesh.bytes_summed * mesh.shards // method.steps}


def time_scoring(stage: Stage, runtime: Runtime, world: World, stop: StopRequest) -> dict[str, Any]:
    step = scoring_step(stage, runtime, world)
    return _timed(step, stage.recipe.settings["steps"], stage, world, stop)


def scoring_step(stage: Stage, runtime: Runtime, world: World) -> Step:
    """A step scores the target's test rows as an evaluation does, and so rechecks close calls.

    A model with no head for the target gets a random one.
    """
    assert stage.target_data
    kind, store = stage.target_data.kind, stage.target_data.store("test")
    has_head = kind.choose_head(read_description(stage.pretrained).heads)
    model = FrozenModel(
        stage.pretrained,
        world,
        stage.recipe.precision,
        runtime.kernels,
        new_head=None if has_head else kind.own_head,
    )
    return lambda _: {"pairs": len(model.outputs(store, kind)), "tokens": int(store.lengths.sum())}


def _timed(step: Step, steps: int, stage: Stage, world: World, stop: StopRequest) -> dict[str, Any]:
    """Time every step but the first."""
    timed = []
    for number in range(steps):
        if world.any(bool(stop)):
            raise Interrupted("the benchmark was stopped")
        began = time.perf_counter()
        work = step(number)
        timed.append((time.perf_counter() - began, work["pairs"], work["tokens"]))
    seconds, pairs, tokens = zip(*timed[1:], strict=True)
    on_gpu = torch.cuda.max_memory_allocated() if world.device.type == "cuda" else 0
    rss_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "seconds_per_step": round(statistics.median(seconds), 4),
        "pairs_per_step": round(statistics.fmean(pairs)),
        "tokens_per_step": round(statistics.fmean(tokens)),
        "peak_rss_gib": round(float(world.each(rss_kib).max()) / 2**20, 1),
        "peak_gpu_gib": round(float(world.each(on_gpu).max()) / 2**30, 1),
        "device": world.device.type,
        "precision": str(resolve_precision(stage.recipe.precision, world)).removeprefix("torch."),
        "ranks": world.size,
    }
