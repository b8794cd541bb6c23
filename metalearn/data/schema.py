"""Which column of a table holds which field."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from metalearn.errors import UserError, suggestion


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


@dataclass(frozen=True)
class Schema:
    """The fields that a kind of task reads from a table."""

    names: Mapping[str, Sequence[str]]
    """Each field's usual column names, best first."""
    order: Sequence[str]
    """The fields of a labelled example, in the order that a file without a header has them."""
    required: Sequence[str]
    unpack: Callable[[Any, Path], list[tuple[str, Any]] | None] = lambda value, path: None
    """The rows of a nested JSON document, with their places, or None if the value is no such
    document."""

    is_data: Callable[[list[list[str]]], bool] = lambda rows: True
    """Whether a file's first rows, in which no header was recognised, can be read in `order`."""

    def requiring(self, fields: Sequence[str]) -> Schema:
        return replace(self, required=fields)

    def renamed(self, columns: Mapping[str, str | int], path: Path) -> Schema:
        if unknown := columns.keys() - self.names.keys():
            field = next(iter(unknown))
            raise UserError(
                f"{path}: unknown field '{field}' in columns, {suggestion(field, self.names)}"
            )
        return replace(
            self, names={**self.names, **{field: [str(name)] for field, name in columns.items()}}
        )

    def columns(self, header: Sequence[str], path: Path) -> dict[str, str]:
        return {field: header[position] for field, position in self.positions(header, path).items()}

    def is_header(self, cells: Sequence[str]) -> bool:
        found = set(map(_plain, cells))
        fields = sum(any(_plain(name) in found for name in names) for names in self.names.values())
        return fields >= 2

    def has_required(self, cells: Sequence[str]) -> bool:
        found = set(map(_plain, cells))
        return all(found.intersection(map(_plain, self.names[field])) for field in self.required)

    def positions(self, header: Sequence[str], path: Path) -> dict[str, int]:
        cells = [_plain(cell) for cell in header]
        positions = {}
        for field, names in self.names.items():
            name = next((name for name in map(_plain, names) if name in cells), None)
            if name is not None:
                if cells.count(name) > 1:
                    raise UserError(f"{path}: several columns are named '{name}'")
                positions[field] = cells.index(name)
            elif field in self.required:
                raise UserError(
                    f"{path}: no {field} column among {', '.join(header)}. Name it with `columns: "
                    f"{{{field}: NAME}}`"
                )
        return positions
