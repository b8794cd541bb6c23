"""Heat maps of the target's score, by the shot and the languages of meta-training."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from metalearn.report.figures import annotated_grid, panels
from metalearn.runs.results import CellResult

_MOST_PANELS = 24
_SHOWN_OTHERWISE = (
    "row",
    "shot",
    "languages",
    "method",
    "finetune",
    "train.shot",
    "finetune.shot",
    "train.tasks",
)
Panel = dict[tuple[int, str], float]
"""A score for each shot and language set."""


def heat_maps(results: Sequence[CellResult], split: str) -> bytes | None:
    """Draw a panel for each combination of the grid's other axes, so no cells are averaged."""
    found: dict[str, Panel] = {}
    for result in results:
        facts, score = result.cell.facts, getattr(result, split)
        if score is not None and facts.shot is not None and facts.target:
            others = [
                f"{axis}={label}"
                for axis, label in result.cell.labels.items()
                if axis not in _SHOWN_OTHERWISE
            ]
            title = ", ".join([result.cell.method, result.cell.ending, *others])
            place = facts.shot, facts.languages
            if place in found.get(title, {}):  # they differ in something that has no axis
                title = f"{title} ({result.cell.name})"
            found.setdefault(title, {})[place] = score.mean
    scores = [score for panel in found.values() for score in panel.values()]

    def draw(axes: Axes, panel: Panel) -> None:
        shots = sorted({shot for shot, _ in panel})
        languages = sorted({names for _, names in panel}, key=lambda names: (len(names), names))
        values = np.array(
            [[panel.get((shot, names), np.nan) for shot in shots] for names in languages]
        )
        annotated_grid(
            axes, values, shots, languages, (min(scores) - 0.01, max(scores) + 0.01), ".1f"
        )
        axes.set_xlabel("shot")

    # A panel with a single number shows nothing that the tables do not.
    shown = [(title, panel) for title, panel in found.items() if len(panel) > 1]
    return panels(dict(shown[:_MOST_PANELS]), draw, height=2) if shown else None
