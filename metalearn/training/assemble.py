"""Putting together the model, engine, method and scorer of a stage, on every rank."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from metalearn.config.settings import Runtime
from metalearn.engine.base import Engine
from metalearn.engine.learner import Learner
from metalearn.engine.memory import most_tokens_kept
from metalearn.engine.mesh import Mesh
from metalearn.engine.method import Method
from metalearn.engine.plain import PlainEngine
from metalearn.engine.scoring import Scorer
from metalearn.engine.world import World, resolve_precision
from metalearn.engine.zero import ZeroEngine
from metalearn.methods import method_class
from metalearn.model.kernels import choose_kernels
from metalearn.model.loading import load_model
from metalearn.model.network import Network
from metalearn.runs.folders import StageFolder
from metalearn.tasks.nli import NLI
from metalearn.training.stage import Stage


@dataclass(frozen=True)
class Training:
    method: Method[Any]
    scorer: Scorer
    dtype: torch.dtype


def starting_model(stage: Stage, runtime: Runtime) -> Any:
    recipe = stage.recipe
    folder = StageFolder(runtime.out, stage.parent).model if stage.parent else stage.pretrained
    return load_model(
        folder,
        NLI.labels,
        recipe.dropout,
        recipe.seed,
        {kind.head for kind in recipe.kinds.values()},
    )


def starting_network(stage: Stage, runtime: Runtime, world: World) -> tuple[Network, Scorer]:
    recipe = stage.recipe
    tokens = np.unique(
        np.concatenate(
            [stage.store(task, split).arrays["vocabulary"] for task, split in recipe.splits]
        )
    )
    network = Network(starting_model(stage, runtime), tokens).train()
    network.kernels = runtime.kernels
    return network, Scorer(network.skeleton(), world, resolve_precision(recipe.precision, world))


@contextmanager
def assemble(
    stage: Stage, runtime: Runtime, world: World, clusters: np.ndarray | None = None
) -> Iterator[Training]:
    gc.collect()  # an earlier stage's buffers may be held in cycles
    recipe = stage.recipe
    method, settings = method_class(recipe.method), recipe.method_settings()
    network, scorer = starting_network(stage, runtime, world)
    dtype = scorer.dtype
    mesh = Mesh(
        world, runtime.parallel.shards if method.runs_tasks_in_parallel(settings) else world.size
    )
    network.kernels = choose_kernels(runtime.kernels, world.device, dtype, mesh.shards)
    engine: Engine
    if mesh.shards == 1:
        engine = PlainEngine(network, mesh, settings, dtype)
    else:
        engine = ZeroEngine(network, mesh, settings, dtype, runtime.parallel.zero)
    corpus, kept = (
        stage.corpus(recipe.trained_on, "train"),
        most_tokens_kept(runtime.memory, network.hf_model.config, dtype, world),
    )
    learner = Learner(
        engine, corpus, recipe.kinds, recipe.seed, clusters, runtime.memory.micro_batches, kept
    )
    yield Training(method(settings, learner), scorer, dtype)
    engine.close()
