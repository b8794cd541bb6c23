"""Named fields from a TSV, CSV, JSON Lines or Parquet file."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metalearn.config.settings import Layout
from metalearn.data.delimited import read_delimited
from metalearn.data.schema import Schema
from metalearn.errors import UserError

Record = dict[str, Any]
_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|\]|$))')


@dataclass(frozen=True)
class Table:
    path: Path
    unit: str
    """What the numbers in `rows` count: lines of text, or rows."""
    rows: list[tuple[int, Record]]
    label_names: list[str] | None = None
    """The meaning of integer labels, where the file records it."""

    def error(self, number: int, cause: str) -> UserError:
        return UserError(f"{self.path}, {self.unit} {number}: {cause}")


def read_table(path: Path, schema: Schema, layout: Layout) -> Table:
    schema = schema.renamed(layout.columns, path)
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path, schema)
    lines = _read_lines(path)
    first = next((line for line in lines if line.strip()), None)
    if first is None:
        raise UserError(f"{path} is empty")
    if not (_JSON_START.match(first) or {".json", ".jsonl"} & set(path.suffixes[-2:])):
        return Table(path, "line", list(read_delimited(path, lines, schema, layout)))
    if first.lstrip().startswith("["):
        unit, objects = "row", list(enumerate(_parse_json(path, "".join(lines), 1), start=1))
    else:
        unit, objects = (
            "line",
            [(n, _parse_json(path, line, n)) for n, line in enumerate(lines, 1) if line.strip()],
        )
    return Table(path, unit, list(_pick_fields(path, unit, objects, schema)))


def _read_lines(path: Path) -> list[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            return list(file)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 TSV, CSV or JSON Lines, or as Parquet") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _parse_json(path: Path, text: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg})") from None


def _pick_fields(path: Path, unit: str, objects: list[tuple[int, Any]], schema: Schema) -> Iterator[tuple[int, Record]]:
    for number, item in objects:
        if not isinstance(item, dict):
            raise UserError(f"{path}, {unit} {number}: expected a JSON object")
    keys = _columns({key: None for _, item in objects for key in item}, schema, path)
    for number, item in objects:
        yield number, {field: item.get(key) for field, key in keys.items()}


def _columns(names: Iterable[str], schema: Schema, path: Path) -> dict[str, str]:
    header = list(names)
    return {field: header[position] for field, position in schema.positions(header, path).items()}


def _read_parquet(path: Path, schema: Schema) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        columns = _columns(file.schema_arrow.names, schema, path)
        values = file.read(list(columns.values())).to_pydict()
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"cannot read {path}: {error}") from None
    rows = zip(*(values[name] for name in columns.values()), strict=True)
    records = [(number, dict(zip(columns, row, strict=True))) for number, row in enumerate(rows, start=1)]
    written_by_datasets = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = written_by_datasets.get("info", {}).get("features", {})
    return Table(path, "row", records, features.get(columns.get("label"), {}).get("names"))
