"""Which code is running."""

import platform
import subprocess
from importlib.metadata import PackageNotFoundError, version

from metalearn.config.documents import PACKAGE
from metalearn.paths import exists

COMMIT_FILE = "COMMIT"
_LIBRARIES = (
    "metalearn",
    "torch",
    "transformers",
    "tokenizers",
    "deepspeed",
    "datasets",
    "submitit",
    "wandb",
    "numpy",
)


def versions() -> dict[str, str | None]:
    """None stands for a library that is not installed."""
    return {"python": platform.python_version()} | {name: _version(name) for name in _LIBRARIES}


def commit() -> str | None:
    """The commit of the checkout or snapshot, with `-dirty` if it had changes.

    An installed copy has none.
    """
    if exists(PACKAGE / COMMIT_FILE):
        return (PACKAGE / COMMIT_FILE).read_text() or None
    if not exists(PACKAGE.parent / ".git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        described = subprocess.run(command, cwd=PACKAGE, capture_output=True, text=True)
        return described.stdout.strip() or None
    except FileNotFoundError:
        return None


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
