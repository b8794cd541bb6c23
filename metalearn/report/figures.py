"""Figures, as PNG. Titles and labels are users' text, so none is read as mathematics."""

import io
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

lazy from metalearn.report.analysis import Analysis, Confusion

Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]
_STYLE: Any = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def panels(
    items: Mapping[str, Any],
    draw: Callable[[Axes, Any], None],
    width: float = 3.6,
    height: float = 2.9,
) -> bytes:
    """A panel for each item, three to a row."""
    columns = min(3, len(items))
    rows = -(-len(items) // columns)
    with (
        matplotlib.rc_context(_STYLE),
        warnings.catch_warnings(action="ignore", category=UserWarning),  # missing glyphs
    ):
        figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
        for place, (title, item) in enumerate(items.items(), start=1):
            axes = figure.add_subplot(rows, columns, place)
            axes.set_title(textwrap.fill(title, int(11 * width)), fontsize=9)
            draw(axes, item)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=130)
    return image.getvalue()


def annotated_grid(
    axes: Axes,
    values: np.ndarray,
    across: Sequence[Any],
    down: Sequence[str],
    scale: tuple[float, float],
    form: str,
) -> None:
    axes.imshow(values, cmap="Blues", vmin=scale[0], vmax=scale[1], aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            colour = "white" if value > np.mean(scale) else "black"
            axes.text(column, row, format(value, form), ha="center", va="center", color=colour)
    axes.set_xticks(range(len(across)), list(map(str, across)))
    axes.set_yticks(range(len(down)), down)


def curves(items: Mapping[str, Curves], across: str, width: float = 5.4) -> bytes:
    def draw(axes: Axes, lines: Curves) -> None:
        for name, (x, y) in lines.items():
            axes.plot(
                x, y, marker="o" if len(x) < 30 else "", markersize=3, linewidth=1.2, label=name
            )
        axes.set_xlabel(across)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(
            list(axes.lines),
            list(lines),
            fontsize=7,
            frameon=False,
            loc="upper center",
            bbox_to_anchor=(0.5, -0.2),
        )

    return panels(items, draw, width, height=3 + 0.17 * max(map(len, items.values())))


def analysis_figures(analyses: Mapping[str, Analysis]) -> dict[str, bytes]:
    """Those of pca, hausdorff, cca and confusion for which some stage has the data."""
    drawers: dict[str, Callable[[Any], bytes]] = {
        "pca": _pca,
        "hausdorff": _hausdorff,
        "cca": _cca,
        "confusion": _confusion,
    }
    found = {
        name: {
            title: getattr(one, name)
            for title, one in analyses.items()
            if getattr(one, name) is not None
        }
        for name in drawers
    }
    return {name: draw(found[name]) for name, draw in drawers.items() if found[name]}


def _pca(items: Mapping[str, dict[str, list[list[float]]]]) -> bytes:
    def draw(axes: Axes, tasks: dict[str, list[list[float]]]) -> None:
        *auxiliary, target = tasks
        for name in auxiliary:
            axes.plot(*np.transpose(tasks[name]), ".", markersize=4, alpha=0.5, label=name)
        axes.plot(
            *np.transpose(tasks[target]), "kx", markersize=3, markeredgewidth=0.6, label=target
        )
        axes.set(xticks=[], yticks=[], xlabel="first component", ylabel="second component")
        axes.legend(fontsize=7, framealpha=0.7)

    return panels(items, draw, height=3.4)


def _hausdorff(items: Mapping[str, float]) -> bytes:
    def draw(axes: Axes, distances: Mapping[str, float]) -> None:
        axes.bar_label(axes.barh(list(distances), list(distances.values())), fmt="%.3f", padding=3)
        axes.invert_yaxis()
        axes.margins(x=0.15)

    return panels(
        {"Cosine Hausdorff distance (lower is nearer)": items},
        draw,
        width=8,
        height=0.9 + 0.3 * len(items),
    )


def _cca(items: Mapping[str, list[float]]) -> bytes:
    lines = {title: (range(len(layers)), layers) for title, layers in items.items()}
    return curves(
        {"Mean CCA similarity, before and after the stage": lines},
        "layer (0 is the embeddings)",
        width=6.5,
    )


def _confusion(items: Mapping[str, Confusion]) -> bytes:
    def draw(axes: Axes, matrix: Confusion) -> None:
        counts = np.array(matrix.counts, float)
        annotated_grid(axes, counts, matrix.labels, matrix.labels, (0, counts.max()), ".0f")
        axes.set(xlabel=f"predicted, on {matrix.split}", ylabel="gold")
        axes.tick_params(labelsize=7)

    return panels(items, draw)
