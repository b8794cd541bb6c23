"""The numbers in a text, read by the conventions of its language, as exact decimals."""

import functools
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from metalearn.tasks.numbers.conventions import Conventions, conventions
from metalearn.tasks.numbers.words import number_words

_NOT_ASCII = re.compile(r"[^\D0-9]")
_TAKEN = "\0"
_FULL_WIDTH_MARK = re.compile(r"(?<=[０-９])(?:．(?=[０-９])|，(?=[０-９]{3}(?![０-９])))")
_MYRIADS = (10**4, 10**8, 10**12)


@dataclass(frozen=True)
class Number:
    """A number in a text: its character offsets and its value."""

    start: int
    end: int
    value: Decimal
    scaled: bool = False
    """Whether digits are followed by a scale word, which `value` includes."""

    def in_unit(self, unit: int) -> Decimal:
        """Return the value as a multiple of `unit`, for questions like "how many million".

        A small number with no scale word is taken to be in that unit already.
        """
        return self.value / unit if self.scaled or abs(self.value) * 10 >= unit else self.value


@functools.lru_cache(maxsize=256)  # a passage has many questions
def find_numbers(text: str, language: str | None, words: bool = True) -> tuple[Number, ...]:
    """Return the numbers in `text` in order, including spelled-out ones if `words` is set.

    Ordinal words are left out. So is a lone "one" outside English, where it is also an article.
    """
    rules = conventions(language)
    text = _FULL_WIDTH_MARK.sub(lambda mark: unicodedata.normalize("NFKC", mark[0]), text)
    text = _NOT_ASCII.sub(lambda digit: str(unicodedata.decimal(digit[0])), text).translate(
        rules.marks
    )
    numbers = list(_in_digits(text, rules))
    rest = list(text)
    for number in numbers:
        rest[number.start : number.end] = _TAKEN * (number.end - number.start)
    if words:
        spelled = (Number(*found) for found in number_words("".join(rest), rules))
        numbers += [number for number in spelled if number.value != 1 or rules.language == "en"]
    return tuple(sorted(numbers, key=lambda number: number.start))


def asked_unit(question: str, language: str | None) -> int:
    """Return the unit that a question asks for, like 1,000,000 for "How many million ...".

    It is 1 if there is no scale word, or if each is part of a quantity like "5 million".
    """
    rules, numbers = conventions(language), find_numbers(question, language)
    for match in rules.asked_scale.finditer(question):
        start = match.start("scale")
        if not any(
            one.start < start < one.end or (one.scaled and one.start == start) for one in numbers
        ):
            return rules.scales.value(match["scale"])
    return 1


def plain(value: Decimal) -> str:
    """Format a number as DROP does: ASCII digits, a point, and no exponent or trailing zero."""
    return f"{value.normalize() + 0:f}"


def _in_digits(text: str, rules: Conventions) -> Iterator[Number]:
    place = 0
    while match := rules.digits.search(text, place):
        if (value := _value(match["digits"], rules)) is None:  # a date or a list, like 12.03.2010
            for run in re.compile(r"\d+").finditer(text, *match.span("digits")):
                yield Number(*run.span(), Decimal(run[0]))
            place = match.end("digits")
            continue
        word = match["scale"] or match["before"]
        scale, place = rules.scales.value(word), match.end()
        parts = [_Part(value * scale, scale)]
        # The smaller parts of a quantity, like the 2000万 of 1亿2000万.
        while match["scale"] and (more := rules.next_part.match(text, place)):
            if parts[-1].scale == 1 or not (longer := _with_part(parts, more, rules)):
                break
            parts, place = longer, more.end()
        value = sum((part.value for part in parts), Decimal(0))
        yield Number(match.start(), place, -value if match["minus"] else value, bool(word))


@dataclass(frozen=True)
class _Part:
    value: Decimal
    scale: int


def _with_part(parts: list[_Part], more: re.Match[str], rules: Conventions) -> list[_Part] | None:
    """The parts of a quantity with one more, or None if that starts a number of its own."""
    if (digits := _value(more["digits"], rules)) is None:
        return None
    scale = rules.scales.value(more["scale"])
    value, kept = digits * scale, list(parts)
    if rules.language in ("ja", "ko"):  # in 2千5百万, the 万 multiplies all of 2500
        myriad = max((size for size in _MYRIADS if size <= scale), default=1)
        while kept and digits * scale / myriad < kept[-1].scale < min(myriad, _MYRIADS[0]):
            value += kept.pop().value * myriad
    return None if kept and value >= kept[-1].scale else [*kept, _Part(value, scale)]


def _value(digits: str, rules: Conventions) -> Decimal | None:
    digits = re.sub(r"[^\d.,]", "", digits)
    if rules.grouped.fullmatch(digits):
        whole, _, fraction = digits.partition(rules.point)
        return Decimal(f"{re.sub('[.,]', '', whole)}.{fraction}")
    # One mark that cannot be grouping thousands is another language's decimal mark.
    return Decimal(digits.replace(",", ".")) if len(re.findall(r"\D", digits)) == 1 else None
