"""`metalearn bench`."""

from enum import StrEnum
from typing import Annotated

import typer

from metalearn.cli.common import Json, Overrides, emit
from metalearn.errors import UserError
lazy from metalearn.cluster.experiment import time_stage
lazy from metalearn.config.overrides import parse_overrides
lazy from metalearn.config.workloads import workload_experiment


class Workload(StrEnum):
    """What can be timed."""

    reptile = "reptile"
    protonet = "protonet"
    finetune = "finetune"
    evaluate = "evaluate"


def bench(
    workload: Workload,
    overrides: Overrides = None,
    shot: Annotated[
        int, typer.Option(min=1, help="Examples of each class, for reptile and protonet.")
    ] = 8,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one to warm up.")] = 3,
    lora: Annotated[
        int | None, typer.Option(min=1, metavar="RANK", help="Train LoRA adapters of this rank.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A hub name or folder, instead of XLM-R base.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time the code that `run` uses, on XNLI and FarsTail pairs."""
    if lora and workload is Workload.evaluate:
        raise UserError("--lora is for training: scoring runs on merged weights, at the same speed")
    changes = parse_overrides(overrides or []) | ({"model": model} if model else {})
    experiment = workload_experiment(workload.value, shot, steps, changes, lora)
    figures = time_stage(
        experiment, "time scoring" if workload is Workload.evaluate else "time steps"
    )
    text = (
        "{seconds_per_step:.3f} s for a step of {pairs_per_step} pairs; peak memory "
        "{peak_rss_gib} GiB"
    )
    emit(
        {"workload": workload.value, "shot": shot, "lora": lora, **figures},
        text.format(**figures),
        as_json,
    )
