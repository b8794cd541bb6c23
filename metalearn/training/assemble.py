"""Putting together the model, engine, method and scorer of a stage, on every rank."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from metalearn.config.settings import Runtime
from metalearn.data.corpus import Corpus
from metalearn.engine.base import Engine
from metalearn.engine.learner import Learner, Texts
from metalearn.engine.memory import most_tokens_kept
from metalearn.engine.mesh import Mesh
from metalearn.engine.method import Method
from metalearn.engine.plain import PlainEngine
from metalearn.engine.scoring import Scorer
from metalearn.engine.task_source import Pools
from metalearn.engine.world import World, resolve_precision
from metalearn.engine.zero import ZeroEngine
from metalearn.methods import method_class
from metalearn.model.copies import without_weights
from metalearn.model.kernels.choice import choose_kernels
from metalearn.model.loading import load_model
from metalearn.model.lora import add_lora
from metalearn.model.network import Network
from metalearn.model.peft_format import read_adapter
from metalearn.model.starting import StartingWeights
from metalearn.model.vocabulary import keep_only_tokens
from metalearn.tasks.prepared import vocabulary
from metalearn.tasks.tokenising import store_of_texts
from metalearn.training.stage import Stage


@dataclass(frozen=True)
class Training:
    """A method that is ready to step, and the scorer of its weights."""

    method: Method[Any]
    scorer: Scorer


@contextmanager
def assemble(
    stage: Stage,
    runtime: Runtime,
    world: World,
    start: Path | None = None,
    made_tasks: Mapping[str, Pools] | None = None,
) -> Iterator[Training]:
    """`start` is the folder of the parent's model, for a stage that has a parent."""
    gc.collect()  # an earlier stage's buffers may be held in cycles
    recipe = stage.recipe
    method = method_class(recipe.method)
    start = start or stage.pretrained
    settings = recipe.method_settings()
    hf_model = load_model(start, stage.heads, recipe.dropout, recipe.seed, merge=not settings.lora)
    settings = settings.for_width(hf_model.config.hidden_size)
    if method.learns_prototypes:
        _turn_off_head_dropout(hf_model)
    stores = [split.store for task in stage.data.values() for split in task.splits.values()]
    if not method.reads_texts:  # or else it may make tokens that no store holds
        keep_only_tokens(hf_model, vocabulary([*stores, *stage.taught.values()]))
    network = Network(hf_model, stage.heads).train()
    dtype = resolve_precision(recipe.precision, world)
    in_groups = method.runs_tasks_in_parallel(settings)
    mesh = Mesh(world, runtime.parallel.shards if in_groups else world.size)
    # ZeRO moves the weights and hooks each module's backward pass, which a graph cannot capture.
    network.backbone.kernels = choose_kernels(
        runtime.kernels,
        hf_model.config,
        world.device,
        dtype,
        world.any,
        can_capture=mesh.shards == 1,
    )
    network.backbone.splits_batches = mesh.shards == 1
    scorer = Scorer(without_weights(network), world, dtype, recipe.precision == "auto")
    if settings.lora:  # the scorer's network stays plain, and is given merged weights
        earlier = read_adapter(start, hf_model)
        add_lora(hf_model, settings.lora, recipe.seed, settings.frozen_layers, earlier)
    engine: Engine
    if mesh.shards == 1:
        engine = PlainEngine(network, mesh, settings, dtype)
    else:
        weights = StartingWeights(hf_model, start)
        engine = ZeroEngine(network, weights, mesh, settings, dtype, runtime.parallel.zero)
    learner = Learner(
        engine,
        Corpus(stage.training_stores()),
        stage.kinds,
        stage.sampling_seed,
        made_tasks or {},
        runtime.memory.micro_batches,
        most_tokens_kept(runtime.memory, hf_model.config, dtype, world),
        _texts(stage, start) if method.reads_texts else None,
    )
    yield Training(method(settings, learner), scorer)
    engine.close()


def _texts(stage: Stage, model: Path) -> Texts:
    tasks = [stage.data[name] for name in stage.recipe.trained_on]
    of_examples = [*task.texts("train", stage.store(task, "train")) for task in tasks]
    return Texts(of_examples, partial(store_of_texts, model, stage.recipe.lengths()))


def _turn_off_head_dropout(hf_model: Any) -> None:
    """Dropout on an embedding would add noise to every distance. The encoder keeps its own."""
    in_encoder = set(hf_model.base_model.modules())
    for module in hf_model.modules():
        if isinstance(module, nn.Dropout) and module not in in_encoder:
            module.p = 0.0
