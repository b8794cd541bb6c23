"""The rows of a spreadsheet, with each cell as the text that it holds."""

import datetime
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

lazy import python_calamine

from metalearn.config.settings import ReadOptions
from metalearn.data.headers import LAST_LINE_OF_A_HEADER, LINES_TO_LOOK_AT, Cells, find_columns
from metalearn.data.schema import Schema
from metalearn.errors import UserError, suggestion

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SPREADSHEET_ERRORS = ("#N/A", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")
"""What a failed formula leaves in a table that is saved as text."""


class DateCell(str):
    """A date or time in ISO form, which need not be how it was typed or is shown."""


class _ErrorCell(str):
    """A failed formula, like #N/A."""


@dataclass(frozen=True)
class Sheet:
    """A worksheet, from its cell A1."""

    name: str
    rows: list[Cells]
    merged: list[tuple[tuple[int, int], tuple[int, int]]]
    """The first and last (row, column) of each merged range, from 0."""

    @property
    def possible_headers(self) -> list[Cells]:
        return self.rows[:LAST_LINE_OF_A_HEADER]


def read_sheets(path: Path, wanted: str | None) -> list[Sheet]:
    """Return the `wanted` sheet, or else every visible one that is not empty."""
    try:
        with path.open("rb") as file:
            book = python_calamine.load_workbook(file)
        if wanted is not None and wanted not in book.sheet_names:
            raise UserError(f"{path}: no sheet '{wanted}', {suggestion(wanted, book.sheet_names)}")
        visible = [
            sheet.name
            for sheet in book.sheets_metadata
            if sheet.visible == python_calamine.SheetVisibleEnum.Visible
            and sheet.typ == python_calamine.SheetTypeEnum.WorkSheet
        ]
        has_merged = path.suffix.lower() != ".ods"  # the library reads none from these
        sheets = [_sheet(book, name, has_merged) for name in ([wanted] if wanted else visible)]
    except (OSError, python_calamine.CalamineError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', '') or error}") from None
    if filled := [sheet for sheet in sheets if not all(row.is_blank() for row in sheet.rows)]:
        return filled
    raise UserError(f"{path} is empty")


def read_workbook(
    path: Path, sheets: list[Sheet], schema: Schema, options: ReadOptions
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the fields of each row, from the one sheet that has the fields."""
    sheet = _sheet_with_data(path, sheets, schema)
    top = [row.values for row in sheet.rows if not row.is_blank()][:LINES_TO_LOOK_AT]
    columns = find_columns(path, schema, options, sheet.possible_headers, top)
    for (first, column), (last, _) in sheet.merged:  # like one passage beside several questions
        if first >= columns.header_line:
            for row in sheet.rows[first + 1 : last + 1]:
                if not row.is_blank() and column < len(row.values):
                    row.values[column] = sheet.rows[first].values[column]
    for line, record in columns.records(sheet.rows[columns.header_line :], path):
        place = f"sheet {sheet.name}, row {line}"
        for field, cell in record.items():
            if isinstance(cell, _ErrorCell):
                raise UserError(f"{path}, {place}: the {field} cell holds the error {cell}")
        yield place, record


def _sheet_with_data(path: Path, sheets: list[Sheet], schema: Schema) -> Sheet:
    for fits in (schema.has_required, schema.is_header):
        if found := [one for one in sheets if any(fits(r.values) for r in one.possible_headers)]:
            sheets = found
            break
    if len(sheets) > 1:
        names = [sheet.name for sheet in sheets]
        raise UserError(
            f"{path}: the data could be in any of the sheets {', '.join(names)}. "
            f"Choose one, as in `sheet: {names[0]}`"
        )
    return sheets[0]


def _sheet(book: Any, name: str, has_merged: bool) -> Sheet:
    sheet = book.get_sheet_by_name(name, load_merged_cells=has_merged)
    values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [Cells(line, list(map(_cell_text, row))) for line, row in enumerate(values, start=1)]
    return Sheet(name, rows, sheet.merged_cell_ranges if has_merged else [])


def _cell_text(value: Any) -> str:
    match value:
        case bool():
            return str(value).upper()
        case float():  # a spreadsheet shows 15 digits, and 12 is stored as 12.0
            return f"{Decimal(f'{value:.15g}'):f}"
        case datetime.date() | datetime.time() | datetime.timedelta():
            return DateCell(str(value))
        case python_calamine.CellError():
            return _ErrorCell(value.value)
    return str(value)
