"""A report's figures and examples, drawn from the best cell of each method."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from metalearn.errors import UserError
from metalearn.files import file_digest
from metalearn.paths import exists, is_file
from metalearn.report.analysis import analyse, stored_analysis
from metalearn.report.comparison import CellAnalysis, best_on_dev
from metalearn.report.figures import Curves, analysis_figures, curves
from metalearn.report.heatmaps import heat_maps
from metalearn.report.sections import Table
from metalearn.runs.folders import StageFolder
from metalearn.runs.prepare import read_split
from metalearn.tasks import task_kind
from metalearn.training.stage import Stage

log = logging.getLogger(__name__)

_MOST_LEADERS, _POINTS_IN_A_CURVE, _MISTAKES = 6, 200, 8
CAPTIONS = {
    "pca": (
        "Representations",
        "Auxiliary tasks in colour and the target in black, on two principal components.",
    ),
    "hausdorff": (
        "Distance between languages",
        "Between the same auxiliary and target representations.",
    ),
    "cca": (
        "Change by layer",
        "How alike each layer is before and after the last stage, on the target's tokens.",
    ),
    "confusion": ("Confusion matrices", "Counts of the target's rows."),
}


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    png: bytes


def leaders(found: Sequence[CellAnalysis]) -> list[CellAnalysis]:
    """For each method, its best cell on dev: a fine-tuned one if there is any, so that like is shown with like."""
    by_method: dict[str, list[CellAnalysis]] = {}
    for finding in found:
        by_method.setdefault(finding.cell.method, []).append(finding)
    best = [
        best_on_dev([one for one in cells if one.cell.facts["finetune"] != "none"])
        or best_on_dev(cells)
        for cells in by_method.values()
    ]
    return list(filter(None, best))[:_MOST_LEADERS]


def pictures(found: Sequence[CellAnalysis], analysis_rows: int) -> Iterator[Picture]:
    results, shown = [one.result for one in found], leaders(found)
    for split in ("test", "dev"):
        if png := heat_maps(results, split):
            yield Picture("Shot and languages", f"Scores on {split}, on one scale.", png)
            break
    if lines := _by_labelled_examples(found):
        png = curves({"Test score": lines}, "labelled examples of each class", width=7)
        yield Picture(
            "What labelling is worth", "Fine-tuning on only so many of the target's examples.", png
        )
    for role, panels in _learning_curves(shown).items():
        if panels:
            caption = "The first seed of each method's best cell on dev. Losses of different methods are not comparable."
            yield Picture(f"Learning curves: {role}", caption, curves(panels, "step"))
    targeted = [one for one in shown if one.folders[0].result()["target"]]
    analyses = {
        one.cell.name: analysis
        for one in targeted
        if (analysis := _analysis(one.folders[0], analysis_rows))
    }
    for name, png in analysis_figures(analyses).items():
        yield Picture(*CAPTIONS[name], png)


def _analysis(folder: StageFolder, rows: int) -> dict[str, Any] | None:
    try:
        return stored_analysis(folder) or (analyse(folder, rows) if rows else None)
    except UserError as error:
        log.warning("No analysis: %s", error)
        return None


def _by_labelled_examples(found: Sequence[CellAnalysis]) -> Curves:
    points: dict[str, dict[int, float]] = {}
    for one in found:
        if (count := one.cell.facts["examples_per_class"]) and one.result.test is not None:
            labels = [
                label
                for axis, label in one.cell.labels.items()
                if label != str(count) or "per_class" not in axis
            ]
            points.setdefault(" ".join(labels) or one.cell.method, {})[count] = one.result.test
    return {
        name: (sorted(line), [line[k] for k in sorted(line)])
        for name, line in points.items()
        if len(line) > 1
    }


def _learning_curves(shown: Sequence[CellAnalysis]) -> dict[str, dict[str, Curves]]:
    found: dict[str, dict[str, Any]] = {"train": {}, "finetune": {}}
    for one in shown:
        last = one.folders[0]
        for folder in [
            last,
            *(StageFolder(last.out, name) for name in filter(None, [last.result()["parent"]])),
        ]:
            records = folder.metrics() if folder.done else []
            if records:
                panels = found[folder.name.partition("-")[0]]
                parts = np.array_split(
                    np.array([(r["step"], r["loss"]) for r in records]),
                    min(len(records), _POINTS_IN_A_CURVE),
                )
                panels.setdefault("Loss", {})[one.cell.name] = np.transpose(
                    [part.mean(0) for part in parts]
                )
                if scored := [
                    (record["step"], record["dev"]) for record in records if "dev" in record
                ]:
                    panels.setdefault("Dev score", {})[one.cell.name] = np.transpose(scored)
    return found


def cluster_table(folder: StageFolder) -> Table | None:
    """DReCa's clusters, if the stage or its parent used them."""
    for name in filter(None, [folder.name, folder.result()["parent"]]):
        if exists(path := folder.out / name / "dreca.json"):
            description = json.loads(path.read_bytes())
            rows = [
                [one["label"], str(one["cluster"]), f"{one['size']:,}", *pair]
                if place == 0
                else ["", "", "", *pair]
                for one in description["clusters"]
                for place, pair in enumerate(one["typical"])
            ]
            note = f"{name} drew from {description['tasks']} tasks. Shown are the pairs nearest each cluster's centre."
            return Table(
                "DReCa's clusters",
                ["label", "cluster", "size", "premise", "hypothesis"],
                rows,
                note,
            )
    return None


def mistake_table(best: CellAnalysis) -> Table | None:
    """From the dev set, so that reading them spoils no test. Left out if the data files have moved or changed."""
    folder = best.folders[0]
    stage = Stage.of(folder)
    target = str(best.cell.facts["target"])
    files = stage.data[target]["dev"].files if "dev" in stage.data.get(target, {}) else []
    if not files or any(
        not is_file(Path(f["path"])) or file_digest(Path(f["path"])) != f["sha256"] for f in files
    ):
        return None
    task = stage.recipe.tasks[target]
    kind, examples = (
        task_kind(task.kind),
        read_split(task, "dev", [Path(file["path"]) for file in files]),
    )
    texts = {example.row: example for example in examples.usable}
    wrong = [
        r
        for r in folder.predictions(target, "dev")
        if not kind.judge(r["prediction"], r["gold"], task.language)[kind.metric]
    ]
    rows = [
        [
            str(r["row"]),
            texts[r["row"]].first[:400],
            texts[r["row"]].second[:400],
            *map(kind.show, (r["gold"], r["prediction"])),
        ]
        for r in wrong[:: max(1, len(wrong) // _MISTAKES)][:_MISTAKES]
    ]
    header = [
        "row",
        *(("premise", "hypothesis") if kind.labels else ("question", "passage")),
        "gold",
        "predicted",
    ]
    return (
        Table(
            "Some mistakes",
            header,
            rows,
            f"Of the {len(wrong):,} that {best.cell.name} makes on dev.",
        )
        if rows
        else None
    )
