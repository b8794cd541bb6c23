"""The record of what made a stage: its settings, and each start's software and hardware."""

import json
import os
import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from metalearn.config.documents import to_yaml
from metalearn.files import write_json, write_text
from metalearn.paths import exists
from metalearn.runs.folders import FORMAT
from metalearn.training.assemble import Training
from metalearn.training.recipe import COMMON_SETTINGS, Recipe
from metalearn.training.software import commit, versions
from metalearn.training.stage import Stage


def record_start(stage: Stage, training: Training, first_step: int, folder: Path) -> None:
    write_text(folder / "config.yaml", to_yaml(experiment_document(stage.recipe)))
    write_json(folder / "stage.json", {"format": FORMAT, "stage": stage.model_dump(mode="json")})
    path = folder / "provenance.json"
    earlier = json.loads(path.read_bytes())["starts"] if exists(path) else []
    mesh = training.method.engine.mesh
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": first_step,
        "versions": versions(),
        "commit": commit(),
        "host": platform.node(),
        "device": mesh.world.device_name,
        "threads": torch.get_num_threads(),
        "precision": str(training.dtype).removeprefix("torch."),
        "groups": mesh.groups,
        "shards": mesh.shards,
        "engine": type(training.method.engine).__name__,
        "kernels": training.method.engine.network.kernels,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }
    files = {
        task: {name: split.files for name, split in splits.items()}
        for task, splits in stage.data.items()
    }
    write_json(
        path,
        {
            "format": FORMAT,
            "steps": training.method.steps,
            "identity": stage.identity,
            "files": files,
            "starts": [*earlier, start],
        },
    )


def experiment_document(recipe: Recipe) -> dict[str, Any]:
    """An experiment file that gives this stage again."""
    stages = list(filter(None, [recipe.parent, recipe]))
    target, score = recipe.target or stages[0].target, set(recipe.score) & set(stages[0].score)
    document = recipe.model_dump(mode="json", include=COMMON_SETTINGS) | {
        "target": target,
        "score": sorted(score),
    }
    tasks = {name: task for stage in stages for name, task in stage.tasks.items()}
    document["tasks"] = {
        name: task.model_dump(mode="json", exclude_defaults=True) for name, task in tasks.items()
    }
    for stage in stages:
        # A stage that several targets share has them all in its own `score`.
        own = [
            task
            for task in stage.score
            if task not in score or (task == target and not stage.target)
        ]
        document[stage.role] = stage.settings | {"score": own}
    return document
