"""Typed records, and the JSON files that hold them."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict

from metalearn.files import read_versioned, write_text


class Record(BaseModel):
    """Plain data that is checked when it is made, and never changes."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class StoredRecord(Record):
    """A record with a file of its own, which also holds the `format` that it was written in."""

    FORMAT: ClassVar[int]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.model_validate(read_versioned(path, cls.FORMAT))

    def write(self, path: Path) -> None:
        write_text(path, self.stored_text())

    def stored(self) -> dict[str, Any]:
        """What its file holds."""
        return {"format": self.FORMAT, **self.model_dump(mode="json")}

    def stored_text(self) -> str:
        return json.dumps(self.stored(), indent=2, ensure_ascii=False) + "\n"
