"""Copies a grid's tables, its finished stages' scores, and its headline predictions to here."""

import json
import shutil
import sys
from pathlib import Path

from metalearn.evaluation.records import json_lines
from metalearn.files import remove, write_text
from metalearn.paths import exists
from metalearn.runs.best import best_cell
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import Manifest
from metalearn.runs.results import stored_results

# Each file of predictions: its grid, the rows of which the best on dev is taken, and the task.
PREDICTIONS = {
    "farstail-zero-shot": ("no-labels", ["Then swapped facts"], "nli-fa"),
    "farstail-unlabelled": ("no-labels", ["Self-trained", "Taught by large"], "nli-fa"),
    "farstail-base": ("farstail-base", ["transfer", "Reptile", "ProtoNet"], "nli-fa"),
    "farstail-base-distilled": ("farstail-base", ["transfer, distilled"], "nli-fa"),
    "topics-unlabelled": (
        "unlabelled-topics",
        ["taught by the names", "then self-trained"],
        "sib-pes_Arab",
    ),
    **{
        task: ("drop-encoders", ["LaBSE", "XLM-R large"], task)
        for task in ("drop-de", "drop-zh", "drop-fa")
    },
}


def keep(launched: Path, results: Path) -> None:
    manifest, kept = Manifest.load(launched.parent.parent, launched.name), results / launched.name
    remove(kept)
    kept.mkdir()
    for table in ("results.md", "results.csv", "report.md"):
        shutil.copyfile(launched / table, kept / table)
    cells = [cell.model_copy(update={"inputs": []}) for cell in manifest.cells]
    without_paths = {
        "cells": cells,
        "inputs": {},
        "addresses": [],
        "starting_models": [],
        "sizes": {},
    }
    manifest.model_copy(update=without_paths).write(kept / "grid.json")
    if exists(launched / "evaluations.csv"):
        shutil.copyfile(launched / "evaluations.csv", kept / "evaluations.csv")
    for name in manifest.parents:
        if (stage := StageFolder(manifest.out, name)).is_current:
            shutil.copyfile(stage.path / "result.json", kept / f"{name}.json")
        if exists(stage.path / "analysis.json"):
            shutil.copyfile(stage.path / "analysis.json", kept / f"{name}.analysis.json")
    keep_predictions(manifest, results / "predictions")


def keep_predictions(manifest: Manifest, folder: Path) -> None:
    """They go without their gold answers, which belong to the data sets."""
    index = folder / "index.json"
    origins = json.loads(index.read_bytes()) if exists(index) else {}
    finished = [one for one in stored_results(manifest) if one.is_finished]
    for name, (grid, rows, task) in PREDICTIONS.items():
        if grid != manifest.name:
            continue
        if not (best := best_cell([one for one in finished if one.cell.name in rows])):
            continue
        (model,) = best.models
        evaluation = model.on_task(task)
        assert evaluation, f"{grid} scores {task}"
        records = model.folder(evaluation).predictions("test")
        key = "id" if "id" in records[0] else "row"
        bare = [{key: one[key], "prediction": one["prediction"]} for one in records]
        write_text(folder / f"{name}.jsonl", json_lines(bare))
        origins[name] = {
            "grid": grid,
            "cell": best.cell.name,
            "stage": model.name,
            "task": task,
            "metric": evaluation.metric,
            "score": evaluation.figure("test"),
        }
        write_text(index, json.dumps(origins, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    keep(Path(sys.argv[1]), Path(__file__).parent)
