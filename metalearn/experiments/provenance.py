"""The record of what made a stage: its settings, and each start's software and hardware."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from metalearn.config.documents import PACKAGE, to_yaml
from metalearn.config.settings import SPLITS, Task
from metalearn.data.sources import address
from metalearn.experiments.folders import FORMAT
from metalearn.experiments.recipe import COMMON_SETTINGS, Recipe
from metalearn.experiments.stage import Stage
from metalearn.experiments.training import Training
from metalearn.files import write_json, write_text

_LIBRARIES = ("metalearn", "torch", "transformers", "tokenizers", "deepspeed", "numpy")


def record_start(stage: Stage, training: Training, first_step: int, folder: Path) -> None:
    write_text(folder / "config.yaml", to_yaml(experiment_document(stage.recipe)))
    path = folder / "provenance.json"
    earlier = json.loads(path.read_bytes())["starts"] if path.exists() else []
    mesh = training.method.engine.mesh
    device = mesh.world.device
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": first_step,
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in _LIBRARIES},
        "commit": _commit(),
        "host": platform.node(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
        "threads": torch.get_num_threads(),
        "precision": str(training.dtype).removeprefix("torch."),
        "groups": mesh.groups,
        "shards": mesh.shards,
        "engine": type(training.method.engine).__name__,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
    }
    files = {task: {name: split.files for name, split in splits.items()} for task, splits in stage.data.items()}
    write_json(path, {"format": FORMAT, "identity": stage.identity, "files": files, "starts": [*earlier, start]})


def experiment_document(recipe: Recipe) -> dict[str, Any]:
    """An experiment file that gives this stage again."""
    document = experiment_document(recipe.parent) if recipe.parent else {"tasks": {}}
    return (
        document
        | recipe.model_dump(mode="json", include=COMMON_SETTINGS)
        | {
            "tasks": document["tasks"] | {name: _without_credentials(task) for name, task in recipe.tasks.items()},
            recipe.role: recipe.settings,
        }
    )


def _without_credentials(task: Task) -> dict[str, Any]:
    document = task.model_dump(mode="json", exclude_defaults=True) | {"kind": task.kind}
    for split in SPLITS:
        for source, written in zip(getattr(task, split), document.get(split, []), strict=True):
            if source.url:
                written["url"] = address(source)
    return document


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def _commit() -> str | None:
    """The checkout's commit, with `-dirty` if it has changes. An installed copy has none."""
    if not (PACKAGE.parent / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        return subprocess.run(command, cwd=PACKAGE, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
