"""The figures of the tables of language by shot."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from metalearn.report.figures import annotated_grid, panels
from metalearn.report.shots import ShotTable

_MOST_PANELS = 24


def shot_heat_maps(tables: Sequence[ShotTable]) -> bytes:
    """One heat map for each table, all on one scale."""
    shown = {f"{table.title} ({table.metric})": table for table in tables[:_MOST_PANELS]}
    scores = np.concatenate([_values(table).ravel() for table in shown.values()])
    scale = np.nanmin(scores) - 0.01, np.nanmax(scores) + 0.01

    def draw(axes: Axes, table: ShotTable) -> None:
        annotated_grid(axes, _values(table), table.shots, list(table.scores), scale, ".1f")
        axes.set_xlabel("shots")

    return panels(shown, draw, height=1.2 + 0.22 * max(len(one.scores) for one in shown.values()))


def shot_curves(tables: Sequence[ShotTable]) -> bytes:
    """The mean over tasks against shots, with its standard deviation over draws."""
    by_metric: dict[str, list[ShotTable]] = {}
    for table in tables[:_MOST_PANELS]:
        by_metric.setdefault(f"Mean {table.metric} over tasks", []).append(table)

    def draw(axes: Axes, lines: list[ShotTable]) -> None:
        shots = sorted({count for table in lines for count in table.shots})
        drawn = []
        for table in lines:
            means = table.means()
            places, heights = list(map(shots.index, means)), [one.mean for one in means.values()]
            errors = [one.sd or 0 for one in means.values()]
            drawn.append(
                axes.errorbar(places, heights, errors, marker="o", markersize=3, capsize=2)
            )
        axes.set_xticks(range(len(shots)), list(map(str, shots)))
        axes.set_xlabel("shots")
        titles = [table.title for table in lines]
        axes.legend(
            drawn, titles, fontsize=7, frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2)
        )

    return panels(by_metric, draw, width=6, height=3.2 + 0.17 * max(map(len, by_metric.values())))


def _values(table: ShotTable) -> np.ndarray:
    spreads = [[table.spread(task, shots) for shots in table.shots] for task in table.scores]
    return np.array([[one.mean if one else np.nan for one in row] for row in spreads])
