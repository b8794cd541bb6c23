"""Atomic writes of files and folders, and content hashes."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from metalearn.errors import UserError
from metalearn.paths import descendants, exists, is_dir, is_file

_WORTH_REMEMBERING = 64 * 2**20


def digest(value: Any) -> str:
    """The SHA-256 of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path, cache: Path | None = None) -> str:
    """The SHA-256 of a file. A large file's is kept in `cache` until the file changes."""
    status = path.stat()
    if cache is None or status.st_size < _WORTH_REMEMBERING:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    stamp = [
        str(path.resolve()),
        status.st_ino,
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
    ]
    memo = cache / "digests" / digest(stamp)
    if exists(memo):
        return memo.read_text()
    found = file_digest(path)
    with suppress(OSError):  # predicting needs no cache that it can write to
        write_text(memo, found)
    return found


def flush(path: Path) -> None:
    """Wait until a file, or every file in a folder, is on the disk."""
    for file in filter(is_file, [path, *descendants(path)]):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and rename it to `path` once the block has made a file or folder there.

    Processes may race to publish one folder. The first wins, so they must all write the same
    content.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_name(path)
    try:
        with naming(path):
            yield scratch
            flush(scratch)
        try:
            scratch.replace(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
    finally:
        remove(scratch)


@contextmanager
def writing_output(path: Path) -> Iterator[Path]:
    """Yield where to write a file that the user named. If the block fails, a file there is kept.

    A rename would replace a pipe, a device or a link, so these are written through.
    """
    if exists(path) and not is_file(path):
        with naming(path):
            yield path
    elif path.is_symlink() or (exists(path) and path.stat().st_nlink > 1):
        with tempfile.NamedTemporaryFile() as scratch, naming(path):
            yield Path(scratch.name)
            with path.open("wb") as file:
                shutil.copyfileobj(scratch, file)
    else:
        with publishing(path) as new:
            yield new
            if exists(path):
                shutil.copymode(path, new)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Add `path` to an OSError that names no file, like the one from a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename:
            raise
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None


def remove_scratch(folder: Path) -> None:
    """Delete the scratch files that killed processes left. Nothing else may be writing there."""
    for path in descendants(folder):
        if path.match(".????????.*"):
            remove(path)


def _scratch_name(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}")


def remove(path: Path) -> None:
    """Delete a file or folder, if it exists.

    A folder is renamed first, so that a kill cannot leave half of it under its own name.
    """
    if is_dir(path):
        with suppress(FileNotFoundError):  # another process was quicker
            shutil.rmtree(path.rename(_scratch_name(path)))
    else:
        path.unlink(missing_ok=True)


def refuse_to_overwrite(source: Path, output: Path | None) -> None:
    if not is_file(source):
        raise UserError(f"{source}: no such file")
    if output and is_dir(output):
        raise UserError(f"{output} is a folder. Name a file to write")
    if output and exists(output) and output.samefile(source):
        raise UserError(f"{output} is an input, and would be overwritten")


def write_text(path: Path, text: str) -> None:
    with publishing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """A stored JSON object, refused if a later release wrote it."""
    record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    if record["format"] > version:
        raise UserError(f"{path} has format {record['format']}, which needs a newer metalearn")
    return record
