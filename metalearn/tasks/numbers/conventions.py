"""How a language writes numbers, from the Unicode CLDR."""

import functools
import re
from dataclasses import dataclass

from babel import Locale, UnknownLocaleError
from babel.numbers import get_decimal_symbol, get_group_symbol

# CLDR has only the scales that Chinese abbreviates with. 千 before a measure is the prefix kilo.
_CHINESE_SCALES = {
    "千": 10**3,
    "百万": 10**6,
    "千万": 10**7,
    "十亿": 10**9,
    "萬": 10**4,
    "億": 10**8,
}
_KILO_MEASURES = "米克瓦卡"
_JOINERS = {"zh": "", "fa": " و "}


@dataclass(frozen=True)
class Conventions:
    """One language's separators and scale words, and the patterns that find its numbers."""

    language: str
    locale: Locale
    marks: dict[int, str]
    """Maps Arabic-script separators to the locale's, one character for one, so offsets hold."""
    scales: dict[str, int]
    joiner: str | None
    """What stands between the parts of a quantity that has several scale words."""
    digits: re.Pattern[str]
    asked_scale: re.Pattern[str]

    def scale_of(self, word: str | None) -> int:
        return self.scales[" ".join(word.casefold().split())] if word else 1


@functools.cache
def conventions(language: str | None) -> Conventions:
    """Return a language's conventions, or English ones for None or a language that CLDR lacks."""
    try:
        locale = Locale.parse((language or "en").replace("-", "_"))
    except ValueError, UnknownLocaleError:
        locale = Locale("en")
    point, group = get_decimal_symbol(locale), get_group_symbol(locale)
    scales = _scales(locale)
    scale = (
        "|".join(word.replace(" ", r"\s") for word in sorted(scales, key=len, reverse=True))
        or "(?!)"
    )
    if locale.language == "zh":
        after = f"(?!(?<=千)[{_KILO_MEASURES}])"
        asked = f"(?:多少|几|幾|以|[(（:：])(?P<scale>{scale}){after}"
    else:
        after = r"\b"
        asked = rf"(?<!\ba )\b(?P<scale>{scale})(?:s|es?)?\b"
    spaces = "\u00a0\u202f\u2009’"
    if group.isspace():
        spaces += " "
    whole = rf"\d{{1,3}}(?:[{spaces}]\d{{3}})+(?!\d)|\d+"
    if point == ".":
        whole += r"|(?<![\w.])\.\d+"
    digits = (
        r"(?P<minus>(?<![^\s(])(?<!\d\s)[-−])?"
        rf"(?P<digits>(?:{whole})(?:[.,]\d+)*)"
        rf"(?:\s?(?P<scale>{scale}){after})?"
    )
    marks = {ord("٫"): point, ord("٬"): group}
    patterns = (re.compile(pattern, re.IGNORECASE) for pattern in (digits, asked))
    return Conventions(
        locale.language, locale, marks, scales, _JOINERS.get(locale.language), *patterns
    )


def _scales(locale: Locale) -> dict[str, int]:
    """Map scale words to their values, from CLDR patterns like `0 Millionen` and `0 Mio.`.

    The shortest abbreviations, like `0 M`, are too ambiguous and are left out.
    """
    scales = dict(_CHINESE_SCALES) if locale.language == "zh" else {}
    for form, shortest in (("long", 1), ("short", 3)):
        for patterns in locale.compact_decimal_formats[form].values():
            for size, pattern in patterns.items():
                found = re.fullmatch(r"0\s?([^\W\d][^\d'.]*)('\.')?", pattern.pattern)
                if found and len(found[1]) >= shortest:
                    scales[" ".join(found[1].casefold().split())] = int(size)
    return scales
