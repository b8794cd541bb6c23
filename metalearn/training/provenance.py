"""The record of what made a stage: its settings, and each start's software and hardware."""

import os
import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch

from metalearn.config.documents import to_yaml
from metalearn.config.settings import ModelSettings
from metalearn.files import write_text
from metalearn.paths import exists
from metalearn.records import Record, StoredRecord
from metalearn.tasks.prepared import DataFile
from metalearn.training.assemble import Training
from metalearn.training.software import commit, versions
from metalearn.training.stage import Stage


class Start(Record):
    """One start or resumption of a stage."""

    time: str
    step: int
    versions: dict[str, str | None]
    commit: str | None
    host: str
    device: str
    threads: int
    precision: str
    groups: int
    shards: int
    engine: str
    kernels: str
    slurm_job: str | None


class Provenance(StoredRecord):
    """What provenance.json holds."""

    FORMAT = 1

    steps: int
    identity: dict[str, Any]
    files: dict[str, dict[str, list[DataFile]]]
    """By task and split."""
    starts: list[Start]


def record_start(stage: Stage, training: Training, first_step: int, folder: Path) -> None:
    """Write the stage's config.yaml and stage.json, and add this start to its provenance."""
    write_text(folder / "config.yaml", to_yaml(experiment_document(stage)))
    stage.write(folder / "stage.json")
    engine, path = training.method.engine, folder / "provenance.json"
    start = Start(
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        step=first_step,
        versions=versions(),
        commit=commit(),
        host=platform.node(),
        device=engine.mesh.world.device_name,
        threads=torch.get_num_threads(),
        precision=str(training.scorer.dtype).removeprefix("torch."),
        groups=engine.mesh.groups,
        shards=engine.mesh.shards,
        engine=type(engine).__name__,
        kernels=engine.network.backbone.kernels,
        slurm_job=os.environ.get("SLURM_JOB_ID"),
    )
    files: dict[str, dict[str, list[DataFile]]] = {}
    for task in filter(None, [stage.target_data, *stage.data.values()]):
        files.setdefault(task.name, {}).update(
            {name: one.files for name, one in task.splits.items()}
        )
    earlier = Provenance.read(path).starts if exists(path) else []
    Provenance(
        steps=training.method.steps, identity=stage.identity, files=files, starts=[*earlier, start]
    ).write(path)


def experiment_document(stage: Stage) -> dict[str, Any]:
    """An experiment file that gives this stage again."""
    recipe = stage.recipe
    document = recipe.model_dump(mode="json", include={*ModelSettings.model_fields, "target"})
    # A link, or a hub name with no commit, may lead to other weights later.
    if Path(recipe.model).is_absolute() and not recipe.labels:  # with them, it is in the cache
        document["model"] = str(stage.pretrained)
    elif stage.pretrained.parent.name == "snapshots":
        document["model"] = f"{recipe.model.partition('@')[0]}@{stage.pretrained.name}"
    tasks = {name: task for one in recipe.chain for name, task in one.tasks.items()}
    document["tasks"] = {
        name: task.model_dump(mode="json", exclude_defaults=True) for name, task in tasks.items()
    }
    if recipe.evaluated_on:  # their test passages are held out of training
        document["evaluate"] = {"tasks": recipe.evaluated_on}
    sections: dict[str, list[dict[str, Any]]] = {}
    for one in recipe.chain:
        sections.setdefault(one.label, []).append(one.settings | {"score": one.scored_on})
    return document | {
        label: stages if len(stages) > 1 else stages[0] for label, stages in sections.items()
    }
