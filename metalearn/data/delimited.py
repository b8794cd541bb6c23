"""TSV and CSV, whose delimiter, header and quoting are found from the content."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from metalearn.config.settings import ReadOptions
from metalearn.data.schema import Schema
from metalearn.data.text import Lines
from metalearn.errors import UserError

_DELIMITERS = "\t,;|"
_LINES_ABOVE_HEADER = 20
_QUOTED_FIELD = re.compile(r'"[^"]*(?:""[^"]*)*"')

csv.field_size_limit(2**30)


def read_delimited(
    lines: Lines, schema: Schema, options: ReadOptions
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row's first line number and its fields."""
    path, top = lines.path, list(islice(lines, 50))
    numbered = {
        field: column - 1 for field, column in options.columns.items() if isinstance(column, int)
    }
    found = None if numbered else _find_header(top, schema.is_header)
    delimiter, width = _shape_without_header(top)
    all_data = not found and schema.is_data(
        [_cells(line, delimiter) for line in top if line.strip()]
    )
    if not (found or numbered or all_data):
        found = _find_header(top, schema.has_required)  # as in a file with a text and no label
    if found:
        start, delimiter, header = found
        width, positions = len(header), schema.positions(header, path)
    else:
        start, positions = 0, _positions_without_header(path, width, schema, numbered, all_data)
    quoted = options.quoting == "csv"
    if options.quoting == "auto":
        quoted = _is_quoted(islice(lines, start, None), delimiter, width)
    needed = max(positions.values()) + 1
    for line, cells in _rows(path, islice(lines, start, None), start, delimiter, quoted):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < needed or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} columns where {width} were expected"
            )
        yield line, {field: cells[position] for field, position in positions.items()}


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(
    lines: list[str], is_header: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]] | None:
    for number, line in enumerate(lines[: _LINES_ABOVE_HEADER + 1], start=1):
        for delimiter in _DELIMITERS:
            if is_header(cells := _cells(line, delimiter)):
                return number, delimiter, cells
    return None


def _shape_without_header(lines: list[str]) -> tuple[str, int]:
    """Return the delimiter and column count that fit the most lines."""
    sample = [line for line in lines if line.strip()]
    shapes = [
        (delimiter, len(_cells(line, delimiter))) for delimiter in _DELIMITERS for line in sample
    ]
    shapes += [("\t", line.count("\t") + 1) for line in sample]  # a bare quote can hide tabs
    return max((shape for shape in shapes if shape[1] > 1), key=shapes.count, default=("\t", 1))


def _positions_without_header(
    path: Path, width: int, schema: Schema, numbered: dict[str, int], all_data: bool
) -> dict[str, int]:
    usual = {field: position for position, field in enumerate(schema.order)}
    if numbered:
        return {field: usual[field] for field in schema.required} | numbered
    if all_data and width in (len(usual), len(usual) - 1):  # a test set may have no labels
        return {field: position for field, position in usual.items() if position < width}
    example = ", ".join(f"{field}: {position + 1}" for field, position in usual.items())
    raise UserError(
        f"{path}: found {width} column(s) and no header that names {', '.join(schema.required)}. "
        f"Give their names or numbers, as in `columns: {{{example}}}`"
    )


def _is_quoted(lines: Iterable[str], delimiter: str, width: int) -> bool:
    """Whether the file uses `"` as CSV quoting, and not as plain text.

    A plain quote that is read as quoting could swallow the rows after it.
    """
    well_formed = True
    for line in lines:
        if '"' in line:
            cells = line.rstrip("\r\n").split(delimiter)
            if len(cells) != width:
                return True
            well_formed &= all(
                _QUOTED_FIELD.fullmatch(cell.strip()) for cell in cells if '"' in cell
            )
    return well_formed


def _rows(
    path: Path, lines: Iterable[str], start: int, delimiter: str, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    line = start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: broken quoting ({error}). "
            "If its quotes are plain text, set `quoting: none`"
        ) from None
