"""Numbers that are written in words."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

lazy from cn2an import cn2an
lazy from text_to_num import find_numbers
lazy from unicode_rbnf import RbnfEngine

from metalearn.tasks.numbers.conventions import Conventions, any_of

Found = tuple[int, int, Decimal]
"""The start, the end and the value."""

_TEXT2NUM = ("de", "en", "es", "fr", "it", "nl", "pt")
_WORD = re.compile(r"[^\W\d]+|[^\s-]|(?<!\w)-")
_HANZI = "零〇一二两三四五六七八九"
_CHINESE = re.compile(f"(第)?([{_HANZI}十][{_HANZI}十百千万亿]*(?:点[{_HANZI}]+)?)")
# Japanese leaves out the "one" of 一千五百, but a lone 千 or 百 is often part of a name.
_JAPANESE = re.compile(f"(第)?((?:[{_HANZI}十]|[百千](?=[{_HANZI}十百万亿]))[{_HANZI}十百千万亿]*)")
_BARE_FACTOR = re.compile(f"(?<![{_HANZI}])(?=[十百千])")
_SIMPLIFIED = str.maketrans("萬億兩", "万亿两")
_ARABIC_LETTERS = str.maketrans("يك", "یک")


def number_words(text: str, rules: Conventions) -> Iterator[Found]:
    if rules.language in ("zh", "yue", "ja"):
        return _chinese(text.translate(_SIMPLIFIED), rules.language)
    return (
        _with_text2num(text, rules.language)
        if rules.language in _TEXT2NUM
        else _from_spellings(text, rules)
    )


@dataclass(frozen=True)
class _Token:
    word: str

    def text(self) -> str:
        return self.word.replace("veintiún", "veintiuno")  # text2num lacks the short form

    def nt_separated(self, previous: _Token) -> bool:
        return False

    def not_a_number_part(self) -> bool:
        return False


def _with_text2num(text: str, language: str) -> Iterator[Found]:
    words = list(_WORD.finditer(text))
    for found in find_numbers([_Token(word[0]) for word in words], language, 0):
        if not found.is_ordinal:
            yield words[found.start].start(), words[found.end - 1].end(), Decimal(str(found.value))


def _chinese(text: str, language: str) -> Iterator[Found]:
    for match in (_JAPANESE if language == "ja" else _CHINESE).finditer(text):
        ordinal, numeral = match.groups()
        # Two or three bare digits are a range, like 三四 for "three or four". Four are a year.
        if not ordinal and not re.fullmatch(f"[{_HANZI}]{{2,3}}", numeral):
            try:
                value = _japanese(numeral) if language == "ja" else cn2an(numeral, "normal")
                yield *match.span(), Decimal(str(value))
            except ValueError, KeyError:
                continue  # numerals in an idiom


def _japanese(numeral: str) -> int:
    """Read each myriad on its own: 一万二 is 10,002, where Chinese means 12,000."""
    total = 0
    for group, myriad in re.findall("([^万亿]+)([万亿]?)", numeral):
        size = {"万": 10**4, "亿": 10**8, "": 1}[myriad]
        parts = re.findall("[^十百千]*[十百千]|[^十百千]+", _BARE_FACTOR.sub("一", group))
        total += size * sum(cn2an(part, "normal") for part in parts)
    return total


def _from_spellings(text: str, rules: Conventions) -> Iterator[Found]:
    """Yield spelled-out numbers, using CLDR's spellings of 0 to 999.

    A number is a run of such groups, each with a smaller scale word than the one before.
    """
    values, group = _spellings(rules.language)
    if rules.language == "fa":
        text = text.translate(_ARABIC_LETTERS)
    place = 0
    scale = any_of(rules.scales.after)
    part = re.compile(
        rf"(?<![\w\u200c\x00])(?:({group})(?:\s({scale}))?|({scale}))(?![\w\u200c])", re.IGNORECASE
    )
    while match := part.search(text, place):
        start, total, limit = match.start(), 0, float("inf")
        while match:
            size = rules.scales.value(match[2] or match[3])
            value = values.get((match[1] or "").casefold(), 1) * size
            if value >= limit:
                break
            total, limit, place = total + value, size, match.end()
            joined = rules.joiner.match(text, place)
            match = part.match(text, joined.end()) if joined else None
        yield start, place, Decimal(total)


@functools.cache
def _spellings(language: str) -> tuple[dict[str, int], str]:
    if language not in RbnfEngine.get_supported_languages():
        return {}, "(?!)"
    engine = RbnfEngine.for_language(language)
    values = {
        word.casefold(): n
        for n in range(1000)
        for word in engine.format_number(n).text_by_ruleset.values()
    }
    if language == "fa":  # the usual spellings beside CLDR's
        for ours, other in (("صد", "یکصد"), ("هجده", "هیجده")):
            values |= {re.sub(rf"\b{ours}\b", other, word): n for word, n in values.items()}
    return values, "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
