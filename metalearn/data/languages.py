"""Language codes, and the scripts that are written without spaces."""

import functools
import re
from dataclasses import dataclass

lazy from babel.core import get_global

UNSPACED = re.compile(
    "["
    "\u0e00-\u0fff"  # Thai, Lao and Tibetan
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaadf"  # Myanmar, and Tai Viet
    "\u1780-\u17ff\u19e0-\u19ff"  # Khmer
    "\u1950-\u19df\u1a20-\u1aaf"  # other Tai scripts
    "\u1b00-\u1b7f\ua980-\ua9df\ua000-\ua4cf"  # Balinese, Javanese and Yi
    "\u3040-\u30ff\uff66-\uff9f"  # kana
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"  # Chinese characters
    "]"
)
"""Matches one character of such a script."""


@dataclass(frozen=True)
class Language:
    """The parts of a code like `zh-Hant-TW`. A part that it leaves open is empty."""

    base: str
    script: str = ""
    region: str = ""

    def likeliest(self) -> Language:
        """This language with its open parts filled in: `fa` is `fa-Arab-IR`."""
        usual = get_global("likely_subtags")
        codes = (f"{self.base}_{self.region}", f"{self.base}_{self.script}", self.base)
        likely = _parts(next((usual[code] for code in codes if code in usual), self.base))
        return Language(self.base, self.script or likely.script, self.region or likely.region)

    def agrees_with(self, other: Language) -> bool:
        """Whether they differ at most in what one of them leaves open."""
        if self.base != other.base or len({self.region, other.region} - {""}) > 1:
            return False
        is_open = Language(self.base) in (self, other)
        return is_open or self.likeliest().script == other.likeliest().script


@functools.cache
def parse_language(code: str) -> Language:
    """Read a code of two or three letters, in any case: `fa-IR`, `ZH_hans` or `pes_Arab`."""
    stated = _parts(code)
    usual = _parts(get_global("language_aliases").get(stated.base, stated.base))
    return Language(usual.base, stated.script or usual.script, stated.region or usual.region)


def base_language(code: str | None) -> str | None:
    """A code without its region or script: `fa` for `fa-IR`, and `zh` for `zho_Hans`."""
    return parse_language(code).base if code else None


def same_language(first: str | None, second: str | None) -> bool:
    """Whether two codes mean the same variety, like `fa` and `fa-IR` but not `zh` and `zh-TW`."""
    if not first or not second:
        return first == second
    return parse_language(first).likeliest() == parse_language(second).likeliest()


def _parts(code: str) -> Language:
    base, *tags = re.split("[-_.@]", code.strip().lower())
    script = tags.pop(0).title() if tags and len(tags[0]) == 4 else ""
    has_region = tags and re.fullmatch(r"[a-z]{2}|\d{3}", tags[0])
    return Language(base, script, tags[0].upper() if has_region else "")
