"""The experiments that `metalearn bench` times."""

from collections.abc import Mapping
from typing import Any

from metalearn.config.experiment import load_experiment
from metalearn.config.settings import Experiment


def workload_experiment(
    workload: str, shot: int, timed_steps: int, changes: Mapping[str, Any], lora: int | None = None
) -> Experiment:
    steps = timed_steps + 1  # the first warms up
    stage = {"steps": steps, "lora": {"rank": lora} if lora else None}
    episodic = stage | {"method": workload, "shot": shot}
    on_target = {"train": None, "target": "nli-fa", "finetune": stage}
    settings: dict[str, dict[str, Any]] = {
        # The paper's update, as the reference implementation in the benchmark computes it.
        "reptile": {
            "train": episodic
            | {"way": 2, "outer_lr": 1, "outer_momentum": 0, "adam_state": "reset"}
        },
        "protonet": {"train": episodic | {"queries": 4}},
        "finetune": on_target,
        "evaluate": on_target | {"max_rows": {"test": 512}},
    }
    return load_experiment({"extends": "bench", **settings[workload]}, changes)
