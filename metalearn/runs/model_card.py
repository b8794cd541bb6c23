"""The README.md of an exported model, in the form that the Hugging Face hub shows."""

from pathlib import Path

import numpy as np
from huggingface_hub import ModelCardData

from metalearn.data.languages import base_language
from metalearn.files import write_text
from metalearn.formats import markdown_table, markdown_text, metrics_text
from metalearn.methods.distill import TAUGHT
from metalearn.model.adapter_folder import BASE_FILE, Base
from metalearn.model.pretrained import read_description
from metalearn.runs.folders import StageResult
from metalearn.tasks.prepared import TaskData
from metalearn.training.stage import Stage

_PIPELINES = {"classifier": "text-classification", "span": "question-answering"}
_ADAPTER = (
    f"This is a LoRA adapter, and needs the model that {BASE_FILE} names. "
    "`metalearn merge` makes a whole model of the two."
)
_LICENCE = (
    "This model is derived from its base model and its training data, and their licences apply to "
    "it. Check them before you share it or use it commercially: XNLI, for one, is CC BY-NC 4.0."
)


def write_model_card(folder: Path, stage: Stage, result: StageResult) -> None:
    """Write the model's README.md, with no example's text and no local path in it."""
    description, recipe = read_description(folder), stage.recipe
    lora = recipe.method_settings().lora
    languages = {base_language(seen.language) for seen in description.history}
    # The hub takes an adapter's base_model for the model to apply it to.
    names_base = Base.of(folder).hub if lora else description.base_revision
    header = ModelCardData(
        base_model=description.base_model if names_base else None,
        language=sorted(filter(None, languages)) or None,
        library_name="peft" if lora else "transformers",
        pipeline_tag=_PIPELINES.get(description.heads[0].type),
        tags=["metalearn", recipe.method],
    )
    base = markdown_text(description.base_model or "a model that is not recorded")
    if description.base_revision:
        base += f", at revision {description.base_revision}"
    heads = [[head.type, ", ".join(head.labels)] for head in description.heads]
    data = [
        [seen.name, seen.kind, seen.language or "", "in an earlier stage", ""]
        for seen in stage.earlier.history
    ]
    data += [
        [seen.name, seen.kind, seen.language or "", "through a teacher", ""]
        for seen in description.teachers_history
    ]
    data += [
        _data_row(stage, task, split)
        for task in stage.data.values()
        for split in task.training_splits
    ]
    settings = [
        [key, str(value)] for key, value in stage.identity["settings"].items() if value is not None
    ]
    scores = [
        [task, split, str(figures["n"]), metrics_text(figures)]
        for task, splits in result.scores.items()
        for split, figures in splits.items()
    ]
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {markdown_text(stage.name)}",
        f"Trained with metalearn, from {base}." + (f" {_ADAPTER}" if lora else ""),
        "## Heads",
        f"{header.library_name} loads the first. `metalearn predict --task` uses any of them.",
        markdown_table(["head", "labels"], heads),
        "## Data",
        markdown_table(["task", "kind", "language", "training rows", "from"], data),
        "## Method",
        f"The last stage took {result.steps:,} steps with seed {recipe.seed}, and this is its "
        f"model after step {result.best_step:,}.",
        markdown_table(["setting", "value"], settings),
        "## Scores",
        markdown_table(["task", "split", "n", "percent"], scores)
        if scores
        else "It was not scored.",
        "## Licence",
        _LICENCE,
    ]
    write_text(folder / "README.md", "\n\n".join(part.rstrip() for part in parts) + "\n")


def _data_row(stage: Stage, task: TaskData, split: str) -> list[str]:
    name = task.name if split == "train" else task.name + TAUGHT
    rows = len(np.unique(stage.training_stores()[name].rows))
    sources = [
        source.hub or Path(file.source).name
        for source, file in zip(getattr(task.task, split), task.splits[split].files, strict=True)
    ]
    return [name, task.task.kind, task.language or "", f"{rows:,}", ", ".join(sources)]
