"""The name of a grid's record. Files with the same stem get a record each: `g`, `g-2`, ..."""

import itertools
import os
import re
from collections.abc import Collection
from pathlib import Path

from metalearn.config.documents import BUILT_IN_ROOT
from metalearn.paths import matching
from metalearn.runs.manifest import Manifest

IN_PYTHON = "settings given in Python"


def addresses(file: Path | None, out: Path) -> list[str]:
    """The ways to know a grid's file again, after either `out` or the whole project has moved."""
    if file is None:
        return [IN_PYTHON]
    file = file.resolve()
    if file.is_relative_to(BUILT_IN_ROOT / "configs"):
        return [f"built-in {file.relative_to(BUILT_IN_ROOT / 'configs')}"]
    return [str(file), os.path.relpath(file, out.resolve())]


def find_record(out: Path, stem: str, file: Path | None, cells: Collection[str] = ()) -> str | None:
    """The name of the record that this file was launched under, if it has one.

    A record of the first release does not name its file. It is taken to be this file's, unless
    `cells` names this grid's cells and it has none of them.
    """
    names = [path.parent.name for path in matching(out / "grids", "*/grid.json")]
    records = [
        Manifest.load(out, name)
        for name in names
        if re.fullmatch(rf"{re.escape(stem)}(-\d+)?", name)
    ]
    for address in addresses(file, out):
        for record in records:
            if address in record.addresses:
                return record.name
    for record in records:
        shares_a_cell = not cells or any(cell.name in cells for cell in record.cells)
        if record.name == stem and not record.addresses and shares_a_cell:
            return stem
    return None


def unused_name(out: Path, stem: str) -> str:
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if not Manifest.is_launched(out, name))


def named(manifest: Manifest, file: Path | None) -> Manifest:
    """Return the record of a grid that is about to be launched, under a name that is its own."""
    out, stem = manifest.out, manifest.name
    cells = {cell.name for cell in manifest.cells}
    name = find_record(out, stem, file, cells) or unused_name(out, stem)
    return manifest.model_copy(update={"name": name, "addresses": addresses(file, out)})
