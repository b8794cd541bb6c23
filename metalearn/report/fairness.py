"""Whether two cells had the same data, budget and fine-tuning, from their stages' records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metalearn.methods.distill import TAUGHT
from metalearn.model.pretrained import read_description
from metalearn.paths import exists
from metalearn.runs.folders import UNTRAINED, StageFolder
from metalearn.runs.manifest import CellRecord
from metalearn.runs.results import ModelResults
from metalearn.training.stage import Stage

# Methods round an epoch up to whole steps of different sizes, so budgets are seldom exactly equal.
_SMALLEST_FAIR_SHARE = 0.9
_COMPARED_ELSEWHERE = {"tasks", "add_target", "score", "steps", "epochs", "examples_per_class"}


@dataclass(frozen=True)
class Phase:
    """The stages that train on auxiliary tasks, or the one that fine-tunes. It may have none."""

    methods: list[str]
    settings: list[dict[str, Any]]
    """Those of each stage."""
    data: dict[str, dict[str, Any]]
    """By task, what decides the rows that it could train on."""
    examples: int
    """How many it passed through the model, over all its steps."""

    @property
    def is_plain(self) -> bool:
        return set(self.methods) <= {"supervised"}

    @property
    def meta_learns(self) -> bool:
        return not set(self.methods) <= {"supervised", "distill"}


@dataclass(frozen=True)
class Training:
    """How a cell's model was made."""

    start: str | None
    """The digest of its starting model. None if the folder of an earlier stage is gone."""
    starts_from_a_stage: bool
    """Whether its `model` was itself trained here, and so has one seed for all the cell's."""
    train: Phase
    finetune: Phase

    @property
    def is_trained(self) -> bool:
        return bool(self.train.methods or self.finetune.methods)


def read_training(cell: CellRecord, model: ModelResults) -> Training:
    folders = model.stage_folder.chain()[::-1] if model.stage else []
    stages = [(folder, folder.stage()) for folder in folders]
    start: str | None = model.name.removeprefix(UNTRAINED)
    if stages:
        first = stages[0][1]
        start = None if first.parent else first.identity["start"][:16]
    return Training(
        start=start,
        starts_from_a_stage=_was_trained_here(Path(cell.facts.model)),
        train=_phase([one for one in stages if not one[1].recipe.for_target]),
        finetune=_phase([one for one in stages if one[1].recipe.for_target]),
    )


def differences(ours: Training, theirs: Training) -> list[str]:
    """Return what makes a comparison unfair, in words.

    One thing may differ, since it is what is compared: the starting model, or else the method of
    training with its settings, or else the method of fine-tuning with its settings.
    """
    if ours.start is None or theirs.start is None:
        return ["what cannot be checked, as an earlier stage's folder is gone"]
    other_model = ours.start != theirs.start
    other_training = bool(_other_settings(ours.train, theirs.train))
    found = ["the starting model"] if other_model and other_training else []
    found += _data_and_budget("training", ours.train, theirs.train)
    found += _data_and_budget("fine-tuning", ours.finetune, theirs.finetune)
    if ours.finetune.methods and theirs.finetune.methods:
        other_method = ours.finetune.methods != theirs.finetune.methods
        settings = _other_settings(ours.finetune, theirs.finetune)
        if settings and (other_model or other_training or not other_method):
            found.append(f"fine-tuning ({', '.join(settings)})")
    return found


def changed_keys(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """A key that only one of them has belongs to another method, or another release."""
    return [key for key in ours if key in theirs and ours[key] != theirs[key]]


def _was_trained_here(model: Path) -> bool:
    if exists(model / "stage.json") or exists(model.parent / "stage.json"):
        return True
    return exists(model / "config.json") and bool(read_description(model).history)


def _phase(stages: Sequence[tuple[StageFolder, Stage]]) -> Phase:
    settings, data, examples = [], dict[str, dict[str, Any]](), 0
    for folder, stage in stages:
        recipe = stage.recipe
        own = {key: x for key, x in recipe.settings.items() if key not in _COMPARED_ELSEWHERE}
        settings.append(own | {"dropout": recipe.dropout})
        examples += sum(record["pairs"] for record in folder.metrics())
        data |= {name: _rows_of(stage, name, "train") for name in stage.labelled_tasks}
        for name in stage.unlabelled_tasks:
            teacher = stage.identity["settings"]["teacher"]
            data[name + TAUGHT] = _rows_of(stage, name, "unlabelled") | {"teacher": teacher}
    return Phase([stage.recipe.method for _, stage in stages], settings, data, examples)


def _rows_of(stage: Stage, name: str, split: str) -> dict[str, Any]:
    """What decides the rows of a split that the stage could train on."""
    task, recipe = stage.data[name], stage.recipe
    is_cut = split == "train" and name == recipe.few_shot_task
    return {
        "files": [file.sha256 for file in task.splits[split].files],
        "columns": [source.columns for source in task.task.sources(split)],
        "passages": [source.passages for source in task.task.sources(split)],
        "language": task.language,
        "swap_facts": task.task.swap_facts,
        "max_rows": getattr(task.max_rows, split),
        "examples_per_class": recipe.settings["examples_per_class"] if is_cut else None,
        "length": task.kind.max_length(recipe.lengths()),
    }


def _other_settings(ours: Phase, theirs: Phase) -> list[str]:
    if ours.methods != theirs.methods:
        return ["method"]
    pairs = zip(ours.settings, theirs.settings, strict=True)
    return list(dict.fromkeys(key for pair in pairs for key in changed_keys(*pair)))


def _data_and_budget(phase: str, ours: Phase, theirs: Phase) -> list[str]:
    found = []
    if ours.data.keys() != theirs.data.keys():
        tasks = (" + ".join(sorted(one.data)) or "none" for one in (ours, theirs))
        found.append(f"{phase} data ({' against '.join(tasks)})")
    elif changed := [
        f"{key} of {task}"
        for task in ours.data
        for key in changed_keys(ours.data[task], theirs.data[task])
    ]:
        found.append(f"{phase} data ({', '.join(changed)})")
    if not (ours.methods and theirs.methods):
        return found
    fewer, more = sorted([ours.examples, theirs.examples])
    if fewer < _SMALLEST_FAIR_SHARE * more:
        found.append(f"{phase} budget ({ours.examples:,} against {theirs.examples:,} examples)")
    # Under one method, LoRA is what is being compared.
    for key in ["frozen_layers"] if ours.methods == theirs.methods else ["frozen_layers", "lora"]:
        values = [{str(stage.get(key)) for stage in one.settings} for one in (ours, theirs)]
        if values[0] != values[1]:
            found.append(f"{phase} budget ({key})")
    return found
