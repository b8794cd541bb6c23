"""Shot x language heat maps of a grid's scores."""

from collections.abc import Sequence

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from metalearn.report.tables import CellResult

_MOST_PANELS = 24
Panel = dict[tuple[int, str], float]
"""A score for each shot and language set."""


def panels(results: Sequence[CellResult], split: str) -> dict[str, Panel]:
    """A panel for each combination of whatever else the grid varies, so that no two cells are ever averaged."""
    found: dict[str, Panel] = {}
    for result in results:
        facts, score = result.cell.facts, getattr(result, split)
        if score is None or facts["shot"] is None:
            continue
        varied = ("row", "shot", "languages", "method", "finetune", "train.shot", "finetune.shot", "train.tasks")
        others = [f"{axis}={label}" for axis, label in result.cell.labels.items() if axis not in varied]
        ending = "zero-shot" if facts["zero_shot"] else f"finetune={facts['finetune']}"
        title, place = ", ".join([facts["method"], ending, *others]), (facts["shot"], facts["languages"])
        if place in found.get(title, {}):  # they differ in something that has no axis
            title = f"{title} ({result.cell.name})"
        found.setdefault(title, {})[place] = score
    return dict(list(found.items())[:_MOST_PANELS])


def draw(title: str, panel: Panel, low: float, high: float) -> np.ndarray:
    """An image, coloured on a scale from `low` to `high`."""
    shots = sorted({shot for shot, _ in panel})
    languages = sorted({names for _, names in panel}, key=lambda names: (len(names), names))
    scores = np.array([[panel.get((shot, names), np.nan) for shot in shots] for names in languages])
    figure = Figure(figsize=(3.5 + 0.8 * len(shots), 1.4 + 0.5 * len(languages)), layout="constrained")
    axes = figure.subplots()
    axes.imshow(scores, cmap="Blues", vmin=low, vmax=high, aspect="auto")
    for (row, column), score in np.ndenumerate(scores):
        if not np.isnan(score):
            axes.text(
                column,
                row,
                f"{score:.1f}",
                ha="center",
                va="center",
                color="white" if score > (low + high) / 2 else "black",
            )
    axes.set_xticks(range(len(shots)), list(map(str, shots)))
    axes.set_yticks(range(len(languages)), languages, parse_math=False)
    axes.set(xlabel="shot", ylabel="languages")
    figure.suptitle(title, parse_math=False, fontsize="medium", wrap=True)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())
