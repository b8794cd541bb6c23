"""`metalearn configs`."""

import shutil
from pathlib import Path

from metalearn.cli.common import Json, emit
from metalearn.paths import exists
lazy from metalearn.config.documents import BUILT_IN_ROOT
lazy from metalearn.errors import UserError


def configs(folder: Path, as_json: Json = False) -> None:
    """Copy the built-in experiments, grids, sweeps, sources and site profiles, for editing."""
    copies = {name: folder / name for name in ("configs", "slurm")}
    if taken := next(filter(exists, copies.values()), None):
        raise UserError(f"{taken} exists, and would be overwritten")
    for name, path in copies.items():
        shutil.copytree(BUILT_IN_ROOT / name, path, ignore=shutil.ignore_patterns("__pycache__"))
    text = f"Copied to {' and '.join(map(str, copies.values()))}. Name a copy by its path."
    emit({name: str(path) for name, path in copies.items()}, text, as_json)
