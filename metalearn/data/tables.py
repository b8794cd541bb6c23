"""Named fields from a TSV, CSV, JSON Lines or Parquet file, streamed a row at a time."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import pyarrow.parquet

from metalearn.config.settings import ReadOptions
from metalearn.data.delimited import read_delimited
from metalearn.data.schema import Schema
from metalearn.data.text import Lines
from metalearn.errors import UserError

Record = dict[str, Any]
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|\]|$))')
MAX_CHARACTERS = 1_000_000
_OBJECTS_THAT_SHOW_THE_KEYS = 100


class TableReader:
    """Reads a data file. Iterating yields each row's location, like `line 7`, and its fields."""

    def __init__(self, path: Path, schema: Schema, options: ReadOptions) -> None:
        self.path = path
        self._schema = schema.renamed(options.columns, path)
        self._options = options
        self._is_parquet = path.suffix.lower() in (".parquet", ".pq")

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        if self._is_parquet:
            return self._parquet_rows()
        lines = Lines(self.path)
        if _JSON_START.match(lines.first()) or {".json", ".jsonl"} & set(self.path.suffixes[-2:]):
            return self._json_rows(lines)
        rows = read_delimited(lines, self._schema, self._options)
        return ((f"line {number}", record) for number, record in rows)

    def error(self, place: str, cause: str) -> UserError:
        return UserError(f"{self.path}, {place}: {cause}")

    def text(self, place: str, value: Any) -> str:
        if isinstance(value, list | dict | bytes):
            raise self.error(place, f"a sentence must be text, not {type(value).__name__}")
        text = "" if value is None else str(value)
        if len(text) > MAX_CHARACTERS:
            raise self.error(
                place, f"a text of {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise self.error(place, "a sentence holds half of a \\u escape pair") from None
        return text

    def label_names(self) -> list[str] | None:
        """The meaning of integer labels, where `datasets` has recorded it."""
        if not self._is_parquet:
            return None
        schema = self._parquet().schema_arrow
        features = (
            json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            .get("info", {})
            .get("features", {})
        )
        return features.get(self._schema.columns(schema.names, self.path).get("label"), {}).get(
            "names"
        )

    def _json_rows(self, lines: Lines) -> Iterator[tuple[str, Record]]:
        objects = self._json_objects(lines)
        start = list(itertools.islice(objects, _OBJECTS_THAT_SHOW_THE_KEYS))
        if start:
            self._schema.columns(list({key: None for _, item in start for key in item}), self.path)
        columns = functools.cache(lambda keys: self._schema.requiring(()).columns(keys, self.path))
        for place, item in itertools.chain(start, objects):
            yield place, {field: item[key] for field, key in columns(tuple(item)).items()}

    def _json_objects(self, lines: Lines) -> Iterator[tuple[str, Record]]:
        for line, value in lines.json_values():
            if isinstance(value, list):
                items = [(f"row {number}", item) for number, item in enumerate(value, start=1)]
            else:
                items = self._schema.unpack(value, self.path) or [(f"line {line or 1}", value)]
            for place, item in items:
                if not isinstance(item, dict):
                    raise self.error(place, "expected a JSON object")
                yield place, item

    def _parquet(self) -> Any:
        try:
            return pyarrow.parquet.ParquetFile(self.path)
        except (OSError, pyarrow.ArrowException) as error:
            raise UserError(f"cannot read {self.path}: {error}") from None

    def _parquet_rows(self) -> Iterator[tuple[str, Record]]:
        file = self._parquet()
        columns = self._schema.columns(file.schema_arrow.names, self.path)
        batches = file.iter_batches(8192, columns=list(columns.values()))
        for number, row in enumerate(
            (row for batch in batches for row in batch.to_pylist()), start=1
        ):
            yield f"row {number}", {field: row[name] for field, name in columns.items()}
