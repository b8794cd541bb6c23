"""A grid file: an experiment file with `axes` to cross and extra `rows`."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from metalearn.config.cells import Cell, cell_name
from metalearn.config.documents import EXPERIMENTS, GRIDS, Document, locate, read_document, validate
from metalearn.config.experiment import resolve
from metalearn.config.grid_settings import GridSettings, Row
from metalearn.config.labels import Axis, Choice, value_label
from metalearn.config.overrides import merge
from metalearn.config.profile import Profile, site_settings
from metalearn.config.settings import Experiment
from metalearn.config.stages import STAGE_SECTIONS
from metalearn.credentials import REDACTED, redact
from metalearn.errors import UserError, suggestion

MAX_EXPERIMENTS = 20_000


class Grid:
    """A grid file, with its overrides and its site's settings."""

    def __init__(
        self,
        name: str,
        document: Document,
        folder: Path,
        overrides: Document,
        profile: Profile | None,
        file: Path | None = None,
    ):
        self.name, self.file, self._folder = name, file, folder
        own, overrides = _take_grid_settings(document), dict(overrides)
        own = merge(own, _take_dotted_axes(overrides, own.get("axes")))
        last = resolve(overrides, Path.cwd())
        own = merge(own, _take_grid_settings(last))
        self.settings = validate(GridSettings, own, name)
        self._base, self._last = resolve(document, folder), merge(site_settings(profile), last)
        self.runtime = validate(Experiment, merge(self._base, self._last), name).runtime()

    def cells(self) -> list[Cell]:
        axes = dict(self.settings.axes)
        seeds: list[Document] = [{"seed": seed} for seed in axes.pop("seed", [])]
        rows = [(row, {"row": row.name}) for row in self.settings.rows]
        if axes or not rows:
            rows.insert(0, (Row(name=self.name, axes=axes), {} if axes else {"row": self.name}))
        count = max(1, len(seeds)) * sum(math.prod(map(len, row.axes.values())) for row, _ in rows)
        if count > MAX_EXPERIMENTS:
            raise UserError(
                f"{self.name} has {count:,} experiments, and the limit is {MAX_EXPERIMENTS:,}"
            )
        choices = [Choice(row.name, resolve(row.settings, self._folder)) for row, _ in rows]
        row_axis = Axis("row", choices, self._base, is_named=True)
        cells = [
            cell
            for (row, labels), choice in zip(rows, choices, strict=True)
            for cell in self._cells_of(row, (row_axis, choice), bool(labels), seeds or [{}])
        ]
        compared = [replace(cell, baseline=self._baseline_of(cell, cells)) for cell in cells]
        return _without_repeats(compared)

    def _baseline_of(self, cell: Cell, cells: list[Cell]) -> str | None:
        """Return the name of the baseline cell that shares the most labels with `cell`."""
        if cell.baseline is None:
            return None
        named = [
            other
            for other in cells
            if {cell.baseline, redact(cell.baseline)}
            & {other.name, cell_name(other.written), other.written.get("row")}
        ]
        if not named:
            advice = suggestion(cell.baseline, (other.name for other in cells))
            raise UserError(
                f"{self.name}: the baseline '{cell.baseline}' is no row or cell; {advice}"
            )
        nearest = max(named, key=lambda other: len(other.plain.items() & cell.plain.items()))
        return None if nearest.name == cell.name else nearest.name

    def _cells_of(
        self, row: Row, as_choice: tuple[Axis, Choice], has_label: bool, seeds: list[Document]
    ) -> Iterator[Cell]:
        given, row_settings = dict(row.axes), as_choice[1].settings
        seeds = [{"seed": seed} for seed in given.pop("seed", [])] or seeds
        base = merge(self._base, row_settings)
        axes = [self._axis(name, values, base) for name, values in given.items()]
        combinations = list(itertools.product(*(axis.choices for axis in axes)))
        figures = [(figure, place) for place, listed in row.published.items() for figure in listed]
        if figures and len(figures) != len(combinations):
            raise UserError(
                f"{self.name}: row {row.name} has {len(combinations)} cells and {len(figures)} "
                "figures"
            )
        if "seed" in self._last:
            seeds = seeds[:1]  # they would all be the same experiment
        for index, chosen in enumerate(combinations):
            layers = [row_settings, *(choice.settings for choice in chosen)]
            documents = [self._combine([*layers, seed], self._last) for seed in seeds]
            has_work = any(
                documents[0].get(key) is not None for key in (*STAGE_SECTIONS, "evaluate")
            )
            if not has_work and len(combinations) > 1:
                continue
            labelled = list(zip(axes, chosen, strict=True))
            if has_label:
                labelled.insert(0, as_choice)
            cell = self._labelled(labelled, [*layers, seeds[0]], documents[0])
            # A published figure belongs to the axes' values as the file has them.
            is_published = figures and cell.plain == cell.written
            figure, place = figures[index] if is_published else (None, None)
            origin = f"{self.name}, cell {cell.name}"
            yield replace(
                cell,
                experiments=[validate(Experiment, document, origin) for document in documents],
                published=figure,
                citation=place,
                baseline=row.baseline or self.settings.baseline,
            )

    def _labelled(
        self, chosen: list[tuple[Axis, Choice]], layers: list[Document], after: Document
    ) -> Cell:
        """An empty cell, with labels that are true of its settings after the overrides."""
        labels, plain = {}, {}
        for axis, choice in chosen:
            # A label that is a value must also survive a later axis that sets the same setting.
            before = self._combine(layers if axis.is_named else [*layers, choice.settings], {})
            label, remark = axis.label(choice, before, after)
            if label is not None:
                plain[axis.name], labels[axis.name] = label, label + remark
        written = {axis.name: choice.label for axis, choice in chosen}
        return Cell(labels or {"row": self.name}, [], written=written, plain=plain)

    def _axis(self, name: str, values: list[Any] | dict[Any, Any], base: Document) -> Axis:
        if not values:
            raise UserError(f"{self.name}: axis {name} has no values")
        if isinstance(values, dict):
            given = [(str(label), settings or {}) for label, settings in values.items()]
        else:
            given = [(value_label(value), self._setting(name, value)) for value in values]
        choices = [
            Choice(label, resolve(settings, self._folder))
            for label, (_, settings) in zip(_safe_labels(given), given, strict=True)
        ]
        return Axis(name, choices, base, is_named=isinstance(values, dict))

    def _setting(self, axis: str, value: Any) -> Document:
        """The settings that a value stands for. Four axes have short names."""
        if axis == "languages":
            names = value if isinstance(value, list) else str(value).split(",")
            own = self._base.get("tasks", {})
            return {
                "train.tasks": [
                    name if name in own or "-" in str(name) else f"nli-{name}" for name in names
                ]
            }
        if axis in ("method", "finetune"):
            stage = "train" if axis == "method" else "finetune"
            if value in (None, "none"):
                return {stage: None}
            return {stage: value if isinstance(value, dict) else {"method": value}}
        if axis == "shot":
            return {f"{stage}.shot": value for stage in STAGE_SECTIONS}
        return {axis: value}

    def _combine(self, layers: list[Document], last: Document) -> Document:
        """Merge one cell's layers of settings, and then the overrides.

        A stage that any layer removes stays removed. A layer that only tunes a stage does not
        create it.
        """
        document = functools.reduce(merge, [*layers, last], self._base)
        row, *choices = layers
        for stage in STAGE_SECTIONS:
            removed = any(layer.get(stage, {}) is None for layer in (*layers, last))
            in_file = any(layer.get(stage) is not None for layer in (self._base, row))
            asked_for = in_file or any(_defines_a_stage(layer.get(stage)) for layer in choices)
            if removed or not asked_for:
                document[stage] = None
        return document


def _safe_labels(choices: Sequence[tuple[str, Document]]) -> Iterator[str]:
    """Labels with no credentials. URLs that differ in nothing else are numbered."""
    seen = Counter[str]()
    for written, _ in choices:
        label = written if REDACTED in written else redact(written)
        seen[label] += 1
        yield f"{label} ({seen[label]})" if REDACTED in label and seen[label] > 1 else label


def _defines_a_stage(section: Any) -> bool:
    """False for settings that only tune a stage."""
    return isinstance(section, list) or (
        isinstance(section, dict) and bool(section.keys() & {"method", "tasks"})
    )


def load_grid(
    name: str | Path, overrides: Document | None = None, profile: Profile | None = None
) -> Grid:
    path = locate(name, GRIDS, EXPERIMENTS)
    return Grid(path.stem, read_document(path), path.parent, overrides or {}, profile, path)


def _take_grid_settings(document: Document) -> Document:
    return {key: document.pop(key) for key in GridSettings.model_fields if key in document}


def _take_dotted_axes(overrides: Document, axes: Any) -> Document:
    """`axes.train.lr=[...]` is the axis `train.lr`, unless the file has a map of labels `train`."""
    taken = {}
    for key in list(overrides):
        section, _, name = key.partition(".")
        outer = axes.get(name.partition(".")[0]) if isinstance(axes, dict) else None
        if section == "axes" and "." in name and not isinstance(outer, dict):
            taken[name] = overrides.pop(key)
    return {"axes": taken} if taken else {}


def _without_repeats(cells: list[Cell]) -> list[Cell]:
    """An override can give cells the same labels. Keep one: the file's own, if it has one."""
    taken = {cell.name for cell in cells if cell.plain == cell.written}
    kept = []
    for cell in cells:
        if cell.plain == cell.written or cell.name not in taken:
            taken.add(cell.name)
            kept.append(cell)
    return kept
