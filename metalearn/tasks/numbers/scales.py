"""Words for large numbers, like million, लाख and 万."""

import re
from dataclasses import dataclass

from babel import Locale

ATTACHED = {
    "zh": "多少|几|幾|以",
    "yue": "幾多|多少|幾|以",
    "ja": "何",
    "ko": "몇 ?",
    "th": "กี่",
    "lo": "ຈັກ",
    "km": "ប៉ុន្មាន",
    "my": "ဘယ်နှစ်|ဘယ်နှ",
}
"""The languages that put no space after a scale word, with how each asks "how many"."""

_CHINESE = {"千": 10**3, "百万": 10**6, "千万": 10**7, "十亿": 10**9, "萬": 10**4, "億": 10**8}
_TRADITIONAL = {"万": 10**4, "亿": 10**8, "百萬": 10**6, "千萬": 10**7, "十億": 10**9}
# CLDR has only the scales that a language abbreviates with, each in one spelling.
_NOT_IN_CLDR = {
    "zh": _CHINESE | _TRADITIONAL,
    "yue": _CHINESE | _TRADITIONAL,
    "ja": {"百": 100, "千": 1000},
    "ko": {"백": 100},
    "th": {"ร้อย": 100},
    "lo": {"ໝື່ນ": 10**4, "ຫມື່ນ": 10**4},
    "km": {"ម៉ឺន": 10**4, "សែន": 10**5, "ពាន់លាន": 10**9},
    "vi": {"ngàn": 10**3, "vạn": 10**4, "tỉ": 10**9},
    "am": {"ሺህ": 10**3},
    "ar": {"ألفا": 10**3, "الف": 10**3, "مليارات": 10**9},
    "hi": {"हजार": 10**3, "करोड": 10**7, "ह\u095bार": 10**3, "करो\u095c": 10**7, "मिलियन": 10**6},
    "bn": {"লক্ষ": 10**5, "মিলিয়ন": 10**6},
    "ta": {"லட்சம்": 10**5, "கோடி": 10**7},
    "te": {"లక్ష": 10**5, "లక్షలు": 10**5, "లక్షల": 10**5, "కోటి": 10**7, "కోట్లు": 10**7},
}
# Tens, hundreds and thousands multiply the larger scales, as in 3千万.
_FACTORS = {"ja": {"十": 10, "百": 100, "千": 1000}, "ko": {"십": 10, "백": 100, "천": 1000}}
# Where a scale word is only the start of another word, like kilo- or "article 5".
_EXCEPTIONS = {
    "zh": "(?!(?<=千)[米克瓦卡])",
    "yue": "(?!(?<=千)[米克瓦卡])",
    "ja": "(?!(?<=千)葉|(?<=京)[都阪成急王]|(?<=百)[貨科])",
    "ko": r"(?!(?<=만)큼|(?<=조)각|(?<=백)분)(?<!제\d조)(?<!제\d\d조)(?<!제\d\d\d조)",
    "th": "(?!(?<=พัน)ธ|(?<=ร้อย)ละ)",
}
_WORD = r"([^\W\d][^\d'.;]*?)('\.')?"


@dataclass(frozen=True)
class ScaleWords:
    """A language's scale words, in lower case, with their values."""

    after: dict[str, int]
    """Those that follow their digits."""
    before: dict[str, int]
    """Those that precede them, like Swahili's `milioni 5`."""
    exceptions: str
    """A pattern that must match at the end of a scale word with no space after it."""

    def value(self, word: str | None) -> int:
        if not word:
            return 1
        return self.after.get(_folded(word)) or self.before.get(_folded(word), 1)


def scale_words(locale: Locale) -> ScaleWords:
    """Read scale words from CLDR's patterns, like `0 Millionen` and `0 Mio.`.

    The shortest abbreviations, like `0 M`, are too ambiguous and are left out.
    """
    after = dict(_NOT_IN_CLDR.get(locale.language, {}))
    before: dict[str, int] = {}
    for form, shortest in (("long", 1), ("short", 3)):
        for patterns in locale.compact_decimal_formats[form].values():
            for size, pattern in patterns.items():
                text = pattern.pattern.partition(";")[0].strip("\u200e\u200f")
                for words, shape in ((after, rf"0\s?{_WORD}"), (before, rf"{_WORD}\s0")):
                    found = re.fullmatch(shape, text)
                    if found and len(found[1]) >= shortest:
                        words[_folded(found[1])] = int(size)
    large = {word: size for word, size in after.items() if size >= 10**4}
    for factor, times in _FACTORS.get(locale.language, {}).items():
        after |= {factor + word: times * size for word, size in large.items()}
    return ScaleWords(after, before, _EXCEPTIONS.get(locale.language, ""))


def _folded(word: str) -> str:
    """A pattern that ignores case takes Turkish's dotted and dotless i for the same letter."""
    return " ".join(re.sub("[İı]", "i", word).casefold().split())
