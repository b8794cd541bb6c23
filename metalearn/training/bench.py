"""Timing the steps of a stage, through the same objects that train and score it."""

import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from metalearn.config.settings import Runtime
from metalearn.data.corpus import Corpus
from metalearn.engine.scoring import Scorer
from metalearn.engine.signals import StopRequest
from metalearn.engine.world import World, resolve_precision
from metalearn.errors import Interrupted
from metalearn.model.kernels.choice import choose_kernels
from metalearn.model.loading import load_model
from metalearn.model.network import Network
from metalearn.training.assemble import assemble
from metalearn.training.stage import Stage


def time_training(
    stage: Stage, runtime: Runtime, world: World, stop: StopRequest
) -> dict[str, Any]:
    with assemble(stage, runtime, world) as training:
        method, mesh = training.method, training.method.engine.mesh
        figures = _timed(method.take_step, method.steps, training.scorer, stop)
    return figures | {"delta_bytes_per_step": mesh.bytes_summed * mesh.shards // method.steps}


def time_scoring(stage: Stage, runtime: Runtime, world: World, stop: StopRequest) -> dict[str, Any]:
    """A step scores the target's test rows, as each scoring on dev does."""
    assert stage.target_data
    network = Network(load_model(stage.pretrained, stage.heads), stage.heads)
    dtype = resolve_precision(stage.recipe.precision, world)
    network.backbone.kernels = choose_kernels(
        runtime.kernels, network.hf_model.config, world.device, dtype, world.any
    )
    scorer = Scorer(network, world, dtype)
    model, kind = scorer.of(network.weights()), stage.target_data.kind
    corpus = Corpus({"test": stage.target_data.store("test")})

    def step(_: int) -> dict[str, float]:
        return {"pairs": len(model.outputs(corpus, kind)), "tokens": int(corpus.lengths.sum())}

    return _timed(step, stage.recipe.settings["steps"], scorer, stop)


def _timed(
    step: Callable[[int], dict[str, float]], steps: int, scorer: Scorer, stop: StopRequest
) -> dict[str, Any]:
    """Time every step but the first. `step` must wait for the device and for all ranks."""
    world, timed = scorer.world, []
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
        "precision": str(scorer.dtype).removeprefix("torch."),
        "ranks": world.size,
    }
