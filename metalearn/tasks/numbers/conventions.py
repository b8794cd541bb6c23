"""How a language writes numbers, from the Unicode CLDR."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

from babel import Locale, UnknownLocaleError
from babel.numbers import get_decimal_symbol, get_group_symbol

from metalearn.data.languages import Language, parse_language
from metalearn.tasks.numbers.scales import ATTACHED, ScaleWords, scale_words

_SPACES = "\u00a0\u202f\u2009’"
_SOUTH_ASIA = ("IN", "PK", "BD", "NP", "LK", "BT")
# What stands between the parts of a quantity, like 1亿2000万. Elsewhere it is a space.
_JOINERS = {"zh": "", "yue": "", "ja": "", "ko": " ?", "th": " ?", "fa": " و ", "ar": " و ?"}
# In these, the last part needs no scale word: 5만 300.
_ENDS_IN_BARE_DIGITS = ("zh", "yue", "ja", "ko", "fa", "ar")


@dataclass(frozen=True)
class Conventions:
    """One language's separators and scale words, and the patterns that find its numbers."""

    language: str
    point: str
    marks: dict[int, str]
    """Maps other scripts' separators to the locale's, one character for one, so offsets hold."""
    scales: ScaleWords
    joiner: re.Pattern[str]
    """What stands between the parts of a quantity that has several scale words."""
    digits: re.Pattern[str]
    """Finds digits, with any sign and scale word."""
    grouped: re.Pattern[str]
    """Matches digits that are written as this language does."""
    next_part: re.Pattern[str]
    """Matches a joiner, and the digits and scale word after it."""
    asked_scale: re.Pattern[str]


@functools.cache
def conventions(code: str | None) -> Conventions:
    """Return a language's conventions, or English ones for None or a language that CLDR lacks."""
    stated = parse_language(code or "en")
    locale = _locale(stated)
    language = locale.language
    point, group = get_decimal_symbol(locale), get_group_symbol(locale)
    scales = scale_words(locale)
    # Wherever the decimal mark is a comma, a plain space groups digits too.
    spaces = _SPACES + (" " if point == "," or group.isspace() else "") + group.strip(".,")
    whole = rf"\d{{1,3}}(?:[{spaces}]\d{{3}})+(?!\d)|\d+"
    # A group like 000 is no number of its own. DROP's own metric splits English at every space.
    if " " not in spaces and language != "en":
        whole = r"\d{1,3}(?: \d{3})* 0\d\d(?: \d{3})*(?!\d)|" + whole
    if point == ".":
        whole += r"|(?<![\w.])\.\d+"
    before, after = any_of(scales.before), any_of(scales.after)
    end = scales.exceptions if language in ATTACHED else r"(?!\w)"
    digits = rf"(?P<digits>(?:{whole})(?:[.,]\d+)*)"
    scale = rf"(?:\s?(?P<scale>{after}){end})"
    signed = rf"(?:\b(?P<before>{before})\s)?(?P<minus>(?<![^\s(])(?<!\d\s)[-−])?{digits}{scale}?"
    joiner = _JOINERS.get(language, " ")
    next_part = f"{joiner}{digits}{scale}{'?' if language in _ENDS_IN_BARE_DIGITS else ''}"
    if language in ATTACHED:
        asked = rf"(?:{ATTACHED[language]}|[(（:：])(?P<scale>{after}){end}"
    else:
        asked = rf"(?<!\ba )\b(?P<scale>{after}|{before})(?:s|es?)?(?!\w)"
    mark = re.escape(group)
    groups = rf"\d{{1,3}}(?:{mark}\d{{3}})+"
    if stated.likeliest().region in _SOUTH_ASIA:  # 1,50,000 stands beside 150,000
        groups += rf"|\d{{1,2}}(?:{mark}\d\d)+{mark}\d{{3}}"
    return Conventions(
        language=language,
        point=point,
        marks={ord("٫"): point, ord("٬"): group},
        scales=scales,
        joiner=re.compile(joiner),
        digits=re.compile(signed, re.IGNORECASE),
        grouped=re.compile(rf"(?:(?!0)(?:{groups})|\d*)(?:{re.escape(point)}\d+)?"),
        next_part=re.compile(next_part, re.IGNORECASE),
        asked_scale=re.compile(asked, re.IGNORECASE),
    )


def _locale(language: Language) -> Locale:
    """CLDR's nearest locale. It lacks most pairs of a language and a region, like de-US."""
    for script, region in ((language.script, language.region), (language.script, ""), ("", "")):
        try:
            return Locale.parse("_".join(filter(None, [language.base, script, region])))
        except ValueError, UnknownLocaleError:
            continue
    return Locale("en")


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of these words that matches."""
    longest_first = sorted(words, key=len, reverse=True)
    return "|".join(re.escape(word).replace(r"\ ", r"\s") for word in longest_first) or "(?!)"
