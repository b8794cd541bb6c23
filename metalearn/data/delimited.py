"""TSV and CSV, whose delimiter, header and quoting are found from the content."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from metalearn.config.settings import ReadOptions
from metalearn.data.headers import LAST_LINE_OF_A_HEADER, LINES_TO_LOOK_AT, Cells, find_columns
from metalearn.data.schema import Schema
from metalearn.data.text import Lines
from metalearn.errors import UserError

_DELIMITERS = "\t,;|"
_QUOTED_FIELD = re.compile(r'"[^"]*(?:""[^"]*)*"')

csv.field_size_limit(2**30)


def read_delimited(
    lines: Lines, schema: Schema, options: ReadOptions
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's place and its fields."""
    path, top = lines.path, list(islice(lines, LINES_TO_LOOK_AT))

    def rows(text: Iterable[str], start: int, delimiter: str, width: int) -> Iterator[Cells]:
        quoted = options.quoting == "csv"
        if options.quoting == "auto":
            quoted = _is_quoted(islice(text, start, None), delimiter, width)
        return _rows(path, islice(text, start, None), start, delimiter, quoted)

    delimiter, width = _shape_without_header(top)
    sample: list[list[str]] = []
    with suppress(UserError):  # the top may end inside a quoted field
        sample.extend(row.values for row in rows(top, 0, delimiter, width) if not row.is_blank())
    columns = find_columns(path, schema, options, possible_headers(top), sample)
    if columns.header:
        delimiter, width = columns.header.delimiter, columns.width
    below = rows(lines, columns.header_line, delimiter, width)
    return ((f"line {line}", record) for line, record in columns.records(below, path))


def possible_headers(lines: Iterable[str]) -> list[Cells]:
    """The first lines, each split at every delimiter in turn."""
    return [
        Cells(number, _cells(line, delimiter), delimiter)
        for number, line in enumerate(islice(lines, LAST_LINE_OF_A_HEADER), start=1)
        for delimiter in _DELIMITERS
    ]


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _shape_without_header(lines: list[str]) -> tuple[str, int]:
    """Return the delimiter and column count that fit the most lines."""
    sample = [line for line in lines if line.strip()]
    shapes = Counter[tuple[str, int]]()
    for delimiter in _DELIMITERS:
        for line in sample:
            shapes[delimiter, len(_cells(line, delimiter))] += 1
    for line in sample:
        shapes["\t", line.count("\t") + 1] += 1  # a bare quote can hide tabs
    best = max((shape for shape in shapes if shape[1] > 1), key=shapes.__getitem__, default=None)
    # A line without the delimiter, and with no quote to continue it, shows one text to a line.
    if best is None or (
        best[0] != "\t"
        and any(best[0] not in line for line in sample[1:])
        and not any(line.count('"') % 2 for line in sample)
        and shapes[best] < 0.9 * len(sample)
    ):
        return "\t", 1
    return best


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
) -> Iterator[Cells]:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True
    )
    line = start + 1
    try:
        for cells in reader:
            yield Cells(line, cells)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: broken quoting ({error}). "
            "If its quotes are plain text, set `quoting: none`"
        ) from None
