"""A copy of the code for queued jobs, so that later edits to the checkout do not affect them."""

import shutil
from pathlib import Path

from metalearn.config.documents import BUILT_IN_ROOT, PACKAGE
from metalearn.files import digest, file_digest, publishing
from metalearn.paths import descendants, exists
from metalearn.training.software import COMMIT_FILE, commit


def _files() -> dict[Path, Path]:
    """Map each path in a snapshot to the source file or built-in config that is copied there."""
    code = {
        path.relative_to(PACKAGE): path
        for path in descendants(PACKAGE)
        if path.suffix in (".py", ".html")
    }
    built_in = [
        path
        for path in descendants(BUILT_IN_ROOT / "configs")
        if path.suffix in (".yaml", ".tsv", ".json", ".jsonl")
    ]
    return code | {path.relative_to(BUILT_IN_ROOT): path for path in built_in}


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
