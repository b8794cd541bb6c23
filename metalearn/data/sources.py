"""Turning a source into a file on disk, downloading it at most once."""

import logging
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

lazy import datasets
lazy import httpx2

from metalearn.config.settings import SPLITS, Runtime, Source, Task
from metalearn.errors import NotOnDisk, NotPrepared, UserError, describe
from metalearn.files import digest, file_digest, publishing
from metalearn.paths import exists, is_dir, is_file

log = logging.getLogger(__name__)


def fetch(source: Source, runtime: Runtime, download: bool = True) -> Path:
    if source.path is not None:
        if not is_file(source.path):
            raise NotOnDisk(f"{source.path}: no such file")
        return source.path
    if runtime.data_dir is not None:
        if not is_dir(runtime.data_dir):
            raise NotOnDisk(f"data_dir {runtime.data_dir}: no such folder")
        if source.stand_in and is_file(runtime.data_dir / source.stand_in):
            return runtime.data_dir / source.stand_in
    if not source.url and not source.hub:
        raise NotOnDisk(
            f"{source.stand_in} has no download. "
            "Put your own at that path in a folder, and set data_dir"
        )
    origin = source.model_dump(include={"url", "sha256", "hub", "revision", "config", "split"})
    name = Path(urlsplit(source.url).path).name if source.url else f"{source.split}.parquet"
    path = runtime.cache / "downloads" / digest(origin)[:16] / name
    if not exists(path):
        if not download:
            raise NotPrepared(f"{address(source)} is not downloaded")
        log.info("Downloading %s", address(source))
        with publishing(path) as scratch:
            _download(source, scratch)
    return _extracted(path, source) if source.member else path


def _extracted(archive: Path, source: Source) -> Path:
    path = archive.parent / digest(source.member)[:16] / Path(str(source.member)).name
    if not exists(path):
        try:
            with zipfile.ZipFile(archive) as opened, publishing(path) as scratch:
                scratch.write_bytes(opened.read(str(source.member)))
        except (KeyError, zipfile.BadZipFile) as error:
            raise UserError(f"{address(source)}: {error.args[0]}") from None
    return path


def address(source: Source) -> str:
    """Return a source's name for messages and records, without any credentials in its URL."""
    if source.url:
        parts = urlsplit(source.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
    if source.hub:
        return " ".join(filter(None, [source.hub, source.config, source.split]))
    return str(source.path or source.stand_in)


def without_credentials(task: Task) -> Task:
    def clean(source: Source) -> Source:
        return source.model_copy(update={"url": address(source)}) if source.url else source

    return task.model_copy(
        update={split: list(map(clean, getattr(task, split))) for split in SPLITS}
    )


def _download(source: Source, path: Path) -> None:
    try:
        if source.url:
            _from_url(source.url, path)
        else:
            _from_hub(source, path)
    except Exception as error:  # the two clients raise many unrelated types
        advice = (
            f". Without a network, put it at {source.stand_in} in a folder "
            "and set data_dir to that folder"
        )
        cause = describe(error).rstrip(".")
        raise UserError(
            f"cannot download {address(source)} ({cause}){advice if source.stand_in else ''}"
        ) from None
    if source.sha256 and (found := file_digest(path)) != source.sha256.lower():
        raise UserError(f"{address(source)} has SHA-256 {found}, not the expected {source.sha256}")


def _from_url(url: str, path: Path) -> None:
    with (
        httpx2.stream("GET", url, follow_redirects=True, timeout=60) as response,
        path.open("wb") as file,
    ):
        if not response.is_success:
            raise UserError(f"HTTP {response.status_code}")
        for chunk in response.iter_bytes():
            file.write(chunk)


def _from_hub(source: Source, path: Path) -> None:
    # Parquet keeps the names of the data set's integer labels.
    datasets.load_dataset(
        source.hub, source.config, split=source.split, revision=source.revision
    ).to_parquet(path)
