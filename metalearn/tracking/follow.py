"""Reading a stage's metrics while it writes them."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from metalearn.runs.folders import StageFolder


class MetricsReader:
    """Reads each step once and in order, even if the file is truncated on resume or is moved."""

    def __init__(self, folder: StageFolder) -> None:
        self._folder, self.last_step = folder, 0
        self._offset, self._last_line = 0, b""

    def new_records(self) -> Iterator[dict[str, Any]]:
        place = self._folder.path if self._folder.is_settled else self._folder.partial
        with suppress(FileNotFoundError), (place / "metrics.jsonl").open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._offset, self._last_line = file.seek(0), b""
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset, self._last_line = self._offset + len(line), line
                record = json.loads(line)
                if record["step"] > self.last_step:
                    self.last_step = record["step"]
                    yield record
