"""A copy of the code for queued jobs, so that later edits to the checkout do not affect them."""

import shutil
from pathlib import Path

from metalearn.config.documents import BUILT_IN_ROOT, PACKAGE
from metalearn.files import digest, file_digest, publishing
from metalearn.paths import descendants, exists, is_file
from metalearn.training.software import COMMIT_FILE, commit


def _files() -> dict[Path, Path]:
    """Map each path in a snapshot to the file that is copied there."""
    places = {path.relative_to(PACKAGE): path for path in descendants(PACKAGE)}
    # A checkout holds the built-in files beside the package, where users may keep models too.
    places |= {
        path.relative_to(BUILT_IN_ROOT): path
        for path in descendants(BUILT_IN_ROOT / "configs")
        if path.suffix in (".yaml", ".tsv", ".json", ".jsonl")
    }
    return {
        place: path
        for place, path in places.items()
        if "__pycache__" not in place.parts and is_file(path)
    }


def snapshot_path(out: Path) -> Path:
    contents = {str(place): file_digest(path) for place, path in _files().items()}
    return out / "code" / digest([contents, commit()])[:12]


def take_snapshot(folder: Path) -> None:
    if not exists(folder):
        with publishing(folder) as scratch:
            for place, path in _files().items():
                (scratch / PACKAGE.name / place).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, scratch / PACKAGE.name / place)
            (scratch / PACKAGE.name / COMMIT_FILE).write_text(commit() or "")
