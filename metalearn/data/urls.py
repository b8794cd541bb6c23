"""Downloading a URL, and finding out whether it still serves the same file."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from pathlib import Path

lazy import httpx2

from metalearn.credentials import redact
from metalearn.errors import UserError, describe
from metalearn.records import Record

_SECONDS_TO_DOWNLOAD, _SECONDS_TO_CHECK = 60, 5


class Served(Record):
    """What a URL served."""

    sha256: str
    version: str | None = None
    """The server's own mark for that content, which spares downloading it to compare."""


def download_url(url: str, path: Path) -> str | None:
    """Write the URL's content to `path`, and return its version."""
    with _response(url, _SECONDS_TO_DOWNLOAD) as response, path.open("wb") as file:
        for chunk in response.iter_bytes():
            file.write(chunk)
        return _version(response)


def served_now(url: str, before: Served) -> Served:
    """Ask the server what it has now. Raises a UserError if it does not say."""
    with _response(url, _SECONDS_TO_CHECK) as response:
        version = _version(response)
        if version and version == before.version:
            return before
        content = hashlib.sha256()
        for chunk in response.iter_bytes():
            content.update(chunk)
        return Served(sha256=content.hexdigest(), version=version)


@contextmanager
def _response(url: str, timeout: float) -> Iterator[httpx2.Response]:
    try:
        with httpx2.stream("GET", url, follow_redirects=True, timeout=timeout) as response:
            if not response.is_success:
                raise UserError(f"HTTP {response.status_code}")
            yield response
    except httpx2.InvalidURL:  # its message may quote a part of the password
        raise UserError("not a valid URL") from None
    except httpx2.HTTPError as error:
        raise UserError(describe(error)) from None


def _version(response: httpx2.Response) -> str | None:
    """Dates count whole seconds, so they cannot tell apart two versions of a very new file."""
    headers = response.headers
    try:
        modified = parsedate_to_datetime(headers["last-modified"])
        is_settled = (parsedate_to_datetime(headers["date"]) - modified).total_seconds() > 1
    except KeyError, TypeError, ValueError:
        return headers.get("etag")
    marks = (headers.get(name, "") for name in ("etag", "last-modified", "content-length"))
    return " ".join(marks) if is_settled else None


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), ()
    return True


logging.getLogger("httpx2").addFilter(_redact_record)  # it logs the URL of every request
