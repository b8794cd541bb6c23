"""What a grid file may say besides an experiment's settings."""

from typing import Any, Literal

from metalearn.config.settings import Settings

KeepModels = Literal["all", "final", "best", "none"]
Axes = dict[str, list[Any] | dict[str | int, dict[str, Any] | None]]


class Row(Settings):
    """Cells that a grid has besides those of its axes."""

    name: str
    """The row's label."""
    settings: dict[str, Any] = {}
    """Laid over the grid's own settings."""
    axes: Axes = {}
    """The row's own axes. Of the grid's, it takes only `seed`."""
    published: dict[str, list[float]] = {}
    """Published figures, in the order of the row's cells, under the place where they stand."""
    baseline: str | None = None
    """The row or cell that this row's cells are compared with."""


class Quoted(Settings):
    """A figure from elsewhere, shown beside ours."""

    name: str
    figure: float
    citation: str


class QuotedByType(Settings):
    """DROP figures from elsewhere, by type of answer."""

    name: str
    figures: dict[str, dict[str, tuple[float, float]]]
    """By task, and by type of answer or `all`: EM and F1 under DROP's official metric."""


class GridSettings(Settings):
    """What a grid file may say besides an experiment's settings."""

    axes: Axes = {}
    """Each axis is a setting with a list of values, or any name with a map from labels to
    settings."""
    rows: list[Row] = []
    """Further cells."""
    baseline: str | None = None
    """The row or cell that all others are compared with, unless their row names another."""
    quoted: list[Quoted] = []
    """Figures from elsewhere to show in the report, each with its `name`, `figure` and
    `citation`."""
    quoted_by_type: list[QuotedByType] = []
    """The same for DROP: each has a `name`, and `figures` as in `{drop-de: {all: [EM, F1], number:
    [EM, F1]}}`."""
    note: str = ""
    """What to know before comparing with `quoted_by_type`."""
    published_with: str | None = None
    """The built-in grid that has the settings of the published figures. Cells that differ from it
    are marked."""
    keep_models: KeepModels = "all"
    """all; final, those that no stage starts from; best, each target's best on its dev set with its
    parent; or none."""
