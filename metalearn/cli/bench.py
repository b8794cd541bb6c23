from enum import StrEnum
from typing import Annotated, Any

import typer

from metalearn.cli.common import Json, Overrides, emit


class Workload(StrEnum):
    reptile = "reptile"
    protonet = "protonet"
    finetune = "finetune"
    evaluate = "evaluate"


def bench(
    workload: Workload,
    overrides: Overrides = None,
    shot: Annotated[int, typer.Option(min=1, help="Examples of each class, for reptile and protonet.")] = 8,
    steps: Annotated[int, typer.Option(min=1, help="Timed steps, after one to warm up.")] = 3,
    model: Annotated[str | None, typer.Option(help="A hub name or folder, instead of XLM-R base.")] = None,
    as_json: Json = False,
) -> None:
    """Time the code that `run` uses, on XNLI and FarsTail pairs."""
    from metalearn.cluster.api import perform
    from metalearn.config.experiment import load_experiment
    from metalearn.config.overrides import parse_overrides

    episodic = {"method": workload.value, "shot": shot, "steps": steps + 1}
    on_target = {"train": None, "target": "nli-fa", "finetune": {"steps": steps + 1}}
    settings: dict[Workload, dict[str, Any]] = {
        Workload.reptile: {"train": episodic | {"way": 2}},
        Workload.protonet: {"train": episodic},
        Workload.finetune: on_target,
        Workload.evaluate: on_target | {"max_rows": {"test": 512}},
    }
    changes = parse_overrides(overrides or []) | ({"model": model} if model else {})
    experiment = load_experiment({"extends": "bench", **settings[workload]}, changes)
    _, figures = perform(experiment, "bench", "time scoring" if workload is Workload.evaluate else "time steps")
    text = "{seconds_per_step:.3f} s for a step of {pairs_per_step} pairs; peak memory {peak_rss_gib} GiB"
    emit({"workload": workload.value, "shot": shot, **figures}, text.format(**figures), as_json)
