"""A report's figures and examples, drawn from the best cell of each method."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from metalearn.errors import UserError
from metalearn.evaluation.clusters import unchanged_examples
from metalearn.formats import Table
from metalearn.report.analysis import Analysis, analyse, stored_analysis
from metalearn.report.comparison import CellAnalysis, best_on_dev
from metalearn.report.figures import Curves, analysis_figures, curves
from metalearn.report.heatmaps import heat_maps
from metalearn.report.shot_figures import shot_curves, shot_heat_maps
from metalearn.report.shots import ShotTable
from metalearn.runs.folders import StageFolder
from metalearn.tasks.prepared import TaskData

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
    """A figure of the page."""

    title: str
    caption: str
    png: bytes


def leaders(cells: Sequence[CellAnalysis]) -> list[CellAnalysis]:
    """Each method's best cell on dev. A fine-tuned one is preferred, to show like with like."""
    by_method: dict[str, list[CellAnalysis]] = {}
    for one in cells:
        if one.folders:
            by_method.setdefault(one.cell.method, []).append(one)
    best = [
        best_on_dev([one for one in group if one.cell.facts.finetune != "none"])
        or best_on_dev(group)
        for group in by_method.values()
    ]
    return list(filter(None, best))[:_MOST_LEADERS]


def shot_pictures(tables: Sequence[ShotTable]) -> Iterator[Picture]:
    if tables:
        yield Picture("Language by shot", "The tables above, on one scale.", shot_heat_maps(tables))
    if any(len(table.shots) > 1 for table in tables):
        caption = "The mean over tasks. Bars are its standard deviation over draws."
        yield Picture("Score against shots", caption, shot_curves(tables))


def pictures(cells: Sequence[CellAnalysis], analysis_rows: int) -> Iterator[Picture]:
    results, shown = [one.result for one in cells], leaders(cells)
    for split in ("test", "dev"):
        if png := heat_maps(results, split):
            caption = f"The target's scores on {split}, on one scale."
            yield Picture("Shot and languages of meta-training", caption, png)
            break
    if lines := _by_labelled_examples(cells):
        png = curves({"Test score": lines}, "labelled examples of each class", width=7)
        yield Picture(
            "What labelling is worth", "Fine-tuning on only so many of the target's examples.", png
        )
    for section, panels in _learning_curves(shown).items():
        caption = (
            "The first seed of each method's best cell on dev. Losses of different methods are "
            "not comparable."
        )
        yield Picture(f"Learning curves: {section}", caption, curves(panels, "step"))
    targeted = [one for one in shown if one.folders[0].result().target]
    analyses = {
        one.cell.name: found
        for one in targeted
        if (found := _analysis(one.folders[0], analysis_rows))
    }
    for name, png in analysis_figures(analyses).items():
        yield Picture(*CAPTIONS[name], png)


def _analysis(folder: StageFolder, rows: int) -> Analysis | None:
    try:
        return stored_analysis(folder) or (analyse(folder, rows) if rows else None)
    except UserError as error:
        log.warning("No analysis: %s", error)
        return None


def _by_labelled_examples(cells: Sequence[CellAnalysis]) -> Curves:
    points: dict[str, dict[int, float]] = {}
    for one in cells:
        if (count := one.cell.facts.examples_per_class) and one.result.test:
            labels = [
                label
                for axis, label in one.cell.labels.items()
                if label != str(count) or "per_class" not in axis
            ]
            points.setdefault(" ".join(labels) or one.cell.method, {})[count] = one.result.test.mean
    return {
        name: (sorted(line), [line[k] for k in sorted(line)])
        for name, line in points.items()
        if len(line) > 1
    }


def _learning_curves(shown: Sequence[CellAnalysis]) -> dict[str, dict[str, Curves]]:
    """By section, and then by panel. A later stage of a section is a line of its own."""
    found: dict[str, dict[str, Any]] = {}
    for one in shown:
        for number, folder in enumerate(reversed(one.folders[0].chain()), start=1):
            if not (records := folder.metrics()):
                continue
            panels, name = found.setdefault(folder.result().stage, {}), one.cell.name
            if name in panels.get("Loss", {}):
                name += f", stage {number}"
            losses = np.array([(record["step"], record["loss"]) for record in records])
            parts = np.array_split(losses, min(len(records), _POINTS_IN_A_CURVE))
            panels.setdefault("Loss", {})[name] = np.transpose([part.mean(0) for part in parts])
            if scored := [(record["step"], record["dev"]) for record in records if "dev" in record]:
                panels.setdefault("Dev score", {})[name] = np.transpose(scored)
    return found


def mistake_table(best: CellAnalysis) -> Table | None:
    """List some mistakes on dev, which keeps test unseen. None if the dev files have changed."""
    model = best.result.models[0]
    evaluation = model.on_task(best.cell.facts.target)
    if evaluation is None or "dev" not in evaluation.scores:
        return None
    folder = model.folder(evaluation)
    data = TaskData.model_validate_json((folder.path / "task.json").read_bytes())
    kind, texts = data.kind, unchanged_examples(data, "dev")
    if not texts:
        return None
    wrong = [
        record
        for record in folder.predictions("dev")
        if not kind.judge(record["prediction"], record["gold"], data.language)[kind.metric]
    ]
    rows = []
    for record in wrong[:: max(1, len(wrong) // _MISTAKES)][:_MISTAKES]:
        example = texts[record["row"]]
        answers = [kind.show(record["gold"]), kind.show(record["prediction"])]
        rows.append([str(record["row"]), example.first[:400], example.second[:400], *answers])
    fields = getattr(kind, "text_fields", ("question", "passage"))
    note = f"Of the {len(wrong):,} that {best.cell.name} makes on dev."
    return (
        Table("Some mistakes", ["row", *fields, "gold", "predicted"], rows, note) if rows else None
    )
