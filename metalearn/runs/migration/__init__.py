"""Bringing a folder of runs from format 1 to format 2.

Format 1 named a stage partly by what it was scored on, and kept those scores in its folder. Every
folder keeps its name. Its scores are copied into evaluations, and it is filed under what would be
its name today, so that a launch finds it. Each write is a rename and can be repeated, so the
migration is safe to kill, and to run twice at once.
"""

import errno
from pathlib import Path
from typing import Any

from metalearn.errors import UserError
from metalearn.files import read_versioned
from metalearn.paths import matching
lazy from metalearn.runs.migration.checkpoints import upgrade_checkpoints
lazy from metalearn.runs.migration.grids import migrate_grid
lazy from metalearn.runs.migration.names import released_name
lazy from metalearn.runs.migration.stages import migrate_stage, upgraded_stage

__all__ = ["migrate", "released_name", "upgrade_checkpoints", "upgraded_stage"]

_FORMAT = 2


def migrate(out: Path) -> None:
    """Upgrade whatever in `out` is still in format 1."""
    try:
        for path in matching(out, "*-*-*/stage.json"):
            if (record := _read_if_there(path)).get("format") == 1:
                migrate_stage(path.parent, record)
        for path in matching(out / "grids", "*/grid.json"):
            if (record := _read_if_there(path)).get("format") == 1:
                migrate_grid(path, record)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise UserError(
            f"{out} was written by an earlier metalearn, and cannot be upgraded without the right "
            f"to write there ({error}). Have its owner run `metalearn list` on it, or copy it"
        ) from None


def _read_if_there(path: Path) -> dict[str, Any]:
    """A running job may have published its stage since the folder was listed."""
    try:
        return read_versioned(path, _FORMAT)
    except FileNotFoundError:
        return {}
