"""Reading a file of predictions, and finding the gold row that each one is for."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from metalearn.config.settings import ReadOptions
from metalearn.data.nested import answer_cell
from metalearn.data.schema import Schema
from metalearn.data.tables import TableReader, file_format, possible_column_names
from metalearn.data.text import Lines
from metalearn.errors import UserError
from metalearn.tasks.base import TaskKind

Key = tuple[str, str]
"""`id` or `row`, and its value."""

_SCHEMA = Schema(
    names={"prediction": ["prediction", "prediction_text"], "row": ["row"], "id": ["id"]},
    order=["prediction"],
    required=["prediction"],
    is_data=lambda rows: False,
)


@dataclass(frozen=True)
class Prediction:
    """One predicted label or answer, with its file and line for messages."""

    place: str
    key: Key
    value: Any

    @classmethod
    def of(cls, record: Any, place: str, position: int, kind: TaskKind) -> Self:
        """Key a record by its `id` if it has one, else by its `row`, else by its position.

        Only questions have ids, so a label goes by its row first.
        """
        names = _SCHEMA.names["prediction"]
        found = [record[name] for name in names if isinstance(record, dict) and name in record]
        if not found:
            raise UserError(f"{place}: expected an object with a `prediction`")
        if record.get("id") not in (None, "") and not (kind.labels and "row" in record):
            return cls(place, key_of("id", record["id"]), found[0])
        row = record.get("row", position)
        try:
            return cls(place, key_of("row", float(row)), found[0])
        except TypeError, ValueError, OverflowError:
            raise UserError(f"{place}: its row, {row!r:.40}, is not a number") from None


def key_of(field: str, value: Any) -> Key:
    """pandas and spreadsheets may have saved the number 7 as 7.0."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    return field, re.sub(r"^(\d+)\.0$", r"\1", text)


def read_predictions(path: Path, kind: TaskKind) -> list[Prediction]:
    """Read records from JSON or a table, or the usual JSON map from id to answer."""
    records = _json_records(path) if file_format(path) == "json" else _table_records(path, kind)
    return [
        Prediction.of(record, f"{path}, {place}", position, kind)
        for position, (place, record) in enumerate(records, start=1)
    ]


def by_key(predictions: Iterable[Prediction], kind: TaskKind) -> dict[Key, Any]:
    predicted: dict[Key, Any] = {}
    for one in predictions:
        if one.key in predicted and (one.key[0] == "row" or predicted[one.key] != one.value):
            raise UserError(f"{one.place}: a second prediction for {' '.join(one.key)}")
        try:
            # A bad label is caught here, where its line is known.
            kind.judge(one.value, [], None)
        except UserError as error:
            raise UserError(f"{one.place}: {error}") from None
        predicted[one.key] = one.value
    return predicted


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    for number, (line, value) in enumerate(Lines(path).json_values()):
        if isinstance(value, list):
            yield from ((f"row {row}", record) for row, record in enumerate(value, start=1))
        elif number == 0 and _is_answer_map(value):
            for name, answer in value.items():
                yield f"id {name}", {"id": name, "prediction": answer}
        else:
            yield f"line {line or 1}", value


def _is_answer_map(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and not value.keys() & {*_SCHEMA.names["prediction"], "label", "row"}
        and not any(isinstance(one, dict) for one in value.values())
    )


def _table_records(path: Path, kind: TaskKind) -> Iterator[tuple[str, Any]]:
    if not any(map(_SCHEMA.has_required, possible_column_names(path, ReadOptions()))):
        raise UserError(f"{path}: expected JSON records, or a table with a `prediction` column")
    table = TableReader(path, _SCHEMA, ReadOptions())
    for place, record in table:
        cell = record["prediction"]
        if kind.labels:
            record["prediction"] = None if cell == "" else cell
        elif kind.name.startswith("drop"):  # a cell may spell out a list of spans
            try:
                record["prediction"] = answer_cell(cell, passage="")
            except ValueError as error:
                raise table.error(place, str(error)) from None
        yield place, record
