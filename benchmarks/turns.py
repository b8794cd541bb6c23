"""Timing one workload, with metalearn and stock code taking turns on the same examples."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from benchmarks.stock import Stock
from metalearn.config.workloads import workload_experiment
from metalearn.data.corpus import Corpus
from metalearn.engine.method import Method
from metalearn.engine.world import World, joined_world, resolve_precision
from metalearn.methods.protonet import ProtoNet
from metalearn.methods.reptile import Reptile
from metalearn.methods.supervised import Supervised
from metalearn.model.loading import quieten_transformers
from metalearn.model.pretrained import find_model
from metalearn.runs.bench import Step, scoring_step
from metalearn.runs.prepare import Preparer
from metalearn.training.assemble import assemble
from metalearn.training.recipe import recipes
from metalearn.training.stage import Stage


@dataclass(frozen=True)
class Workload:
    """What `metalearn bench NAME --shot SHOT --lora LORA` times."""

    name: str
    shot: int = 8
    lora: int | None = None


@dataclass
class Timings:
    """The seconds of each round."""

    device: str
    precision: str
    ours: list[float] = field(default_factory=list)
    stock: list[float] = field(default_factory=list)
    floor: list[float] = field(default_factory=list)
    """What our products with weights would take, at the best rate of that moment."""

    @property
    def ratios(self) -> list[float]:
        return [stock / ours for ours, stock in zip(self.ours, self.stock, strict=True)]

    @property
    def share_of_floor(self) -> float:
        rounds = zip(self.floor, self.ours, strict=True)
        return statistics.median(floor / ours for floor, ours in rounds)


def take_turns(
    workload: Workload, rounds: int, changes: Mapping[str, Any], tuned: bool = True
) -> Timings:
    """In each round, both sides take the same step. One more round comes first, to warm up."""
    quieten_transformers()
    experiment = workload_experiment(workload.name, workload.shot, rounds, changes, workload.lora)
    stage = Preparer(experiment).stage(recipes(experiment, "bench")[0])
    config = find_model(experiment.model, experiment.cache).config
    with joined_world() as world:
        dtype = resolve_precision(stage.recipe.precision, world)
        timings = Timings(world.device.type, str(dtype).removeprefix("torch."))
        stock = partial(
            Stock,
            stage.pretrained,
            device=world.device,
            tuned=tuned,
            has_bf16=resolve_precision("auto", world) == torch.bfloat16,
            lora_rank=workload.lora,
        )
        with _both_sides(workload, stage, experiment.runtime(), world, stock) as (ours, theirs):
            ours(0), theirs(0)()
            for step in range(1, rounds + 1):
                seconds, work = _timed(partial(ours, step))
                timings.ours.append(seconds)
                operations = _product_operations(config, work, workload)
                timings.floor.append(operations / _product_rate(world.device, dtype))
                timings.stock.append(_timed(theirs(step))[0])
    return timings


@contextmanager
def _both_sides(
    workload: Workload, stage: Stage, runtime: Any, world: World, stock: Callable[[Corpus], Stock]
) -> Iterator[tuple[Step, Callable[[int], Callable[[], None]]]]:
    """What takes our step, and what gives the same step in stock code."""
    if workload.name == "evaluate":
        assert stage.target_data
        scorer = stock(Corpus({"test": stage.target_data.store("test")}))
        yield scoring_step(stage, runtime, world), lambda _: scorer.evaluate
        return
    with assemble(stage, runtime, world) as training:
        method = training.method
        yield method.take_step, partial(_same_step, method, stock(method.learner.corpus))


def _same_step(method: Method[Any], stock: Stock, step: int) -> Callable[[], None]:
    if isinstance(method, Reptile):
        tasks = enumerate(method.draw_tasks(step, method.settings.queue))
        queue = [method.inner_batches(task, step, slot) for slot, task in tasks]
        return partial(stock.reptile, queue)
    if isinstance(method, ProtoNet):
        return partial(stock.protonet, *method.episode(step)[1:])
    assert isinstance(method, Supervised)
    return partial(stock.finetune, method.batch(step))


def _timed[T](function: Callable[[], T]) -> tuple[float, T]:
    began = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began, result


def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The device's best rate on a large matrix product, in FLOP/s."""
    rows, size = (32768, 4096) if device.type == "cuda" else (2048, 1024)
    left, right = (torch.randn(count, size, device=device, dtype=dtype) for count in (rows, size))
    return 2 * rows * size * size / min(_timed(lambda: left @ right.T)[0] for _ in range(8))


def _product_operations(
    config: Mapping[str, Any], work: Mapping[str, float], workload: Workload
) -> float:
    """The FLOP of a step's products with the encoder's matrices.

    The last layer needs only one query for each pair. Training adds a product for the input's
    gradient and, unless the matrix is frozen, one for its own.
    """
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    keys_and_values = 2 * hidden**2
    the_rest = 2 * hidden**2 + 2 * hidden * config["intermediate_size"]
    for_a_token = layers * keys_and_values + (layers - 1) * the_rest
    forward = 2 * (work["tokens"] * for_a_token + work["pairs"] * the_rest)
    return float(forward * (1 if workload.name == "evaluate" else 2 if workload.lora else 3))
