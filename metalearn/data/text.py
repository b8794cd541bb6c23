"""Text files, read a line at a time and as often as needed."""

import gzip
import io
import json
import re
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metalearn.errors import UserError

_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|\]|$))')


@dataclass(frozen=True)
class Lines:
    """The lines of a UTF-8 or UTF-16 file, which may be gzipped. Each iteration reads it again."""

    path: Path

    def __iter__(self) -> Iterator[str]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with opener(self.path, "rb") as file:
                encoding = json.detect_encoding(file.peek(4))
                yield from io.TextIOWrapper(file, encoding, newline="")
        except UnicodeError:
            advice = "Save it as UTF-8 TSV, CSV or JSON Lines, or as xlsx or Parquet"
            raise UserError(f"{self.path} is not UTF-8 or UTF-16 text. {advice}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(
                f"cannot read {self.path}: {getattr(error, 'strerror', None) or error}"
            ) from None

    def first(self) -> str:
        """The first line that is not blank."""
        for line in self:
            if line.strip():
                return line
        raise UserError(f"{self.path} is empty")

    def is_json(self) -> bool:
        suffixes = {suffix.lower() for suffix in self.path.suffixes[-2:]}
        return bool(_JSON_START.match(self.first()) or suffixes & {".json", ".jsonl"})

    def json_values(self) -> Iterator[tuple[int, Any]]:
        """Yield (line number, value) for JSON Lines, or a single (0, value) for a JSON file."""
        first = self.first().strip()
        if first.startswith("[") or (first.startswith("{") and not first.endswith("}")):
            yield 0, self._parse("".join(self), 1)
        else:
            yield from (
                (number, self._parse(line, number))
                for number, line in enumerate(self, 1)
                if line.strip()
            )

    def _parse(self, text: str, line: int) -> Any:
        try:
            return _DECODER.decode(text.rstrip())
        except json.JSONDecodeError as error:
            rest = error.doc[error.pos :][:30].partition("\n")[0]
            raise UserError(
                f"{self.path}, line {line + error.lineno - 1}: not valid JSON ({error.msg})"
                + (f" at {rest!r}" if rest else "")
            ) from None
        except RecursionError:
            raise UserError(
                f"{self.path}, line {line}: JSON nested hundreds of levels deep"
            ) from None
        except ValueError as error:
            raise UserError(f"{self.path}, line {line}: {error}") from None


def composed(text: str) -> str:
    """Join letters with their accents, where these are separate characters as macOS stores them.

    Any other text stays as it is, even if NFC would split or reorder its marks.
    """
    joined = unicodedata.normalize("NFC", text)
    return joined if len(joined) < len(text) else text


def scalar_text(value: Any) -> str:
    """An answer as text, with 12.0 as 12. Raises TypeError for anything but a text or a number."""
    if not isinstance(value, str | int | float):
        raise TypeError
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return text.encode(errors="replace").decode()


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, refusing a repeated key that would lose a list or an object.

    `json` keeps a key's last value, and so would drop a passage that shares its id with another.
    """
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for key, value in pairs:
            if merged[key] != value and isinstance(value, dict | list):
                raise ValueError(f"the key {key!r:.80} stands twice in one object")
    return merged


def in_words(label: str) -> str:
    """A label like `card_arrival` or `CardArrival` as words, or "" if it has no letter."""
    words = re.sub(r"[_/]+|(?<=[a-z])(?=[A-Z][a-z])", " ", label).strip()
    return words if any(map(str.isalpha, words)) else ""


_DECODER = json.JSONDecoder(object_pairs_hook=_with_distinct_keys)
