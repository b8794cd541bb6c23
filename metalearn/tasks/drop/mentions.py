"""Finding where a gold answer occurs in a text."""

import re
from collections.abc import Callable
from decimal import Decimal

from metalearn.data.languages import UNSPACED
from metalearn.tasks.drop.reader import PLAIN_NUMBER, Answer
from metalearn.tasks.numbers import find_numbers

Span = tuple[int, int]
"""The start and the end, in characters."""

_EDGES = " \t\r\n.,;:!?\"'“”„«»。，、،"


def mentions(phrase: str, text: str) -> list[Span]:
    """Return every occurrence of `phrase` in `text`, ignoring letter case.

    If any occurrences are whole words, only those count. Part of a longer number never counts.
    """
    words = re.split(r"[\s\u200c-]+", phrase.strip(_EDGES))
    if not any(words) or words[0].lower() not in text.lower():
        return []
    pattern = r"[\s\u200c,–-]*".join(map(re.escape, words))
    found = [
        (start, end)
        for start, end in (match.span() for match in re.finditer(pattern, text, re.IGNORECASE))
        if not _joined(text, start, str.isdecimal) and not _joined(text, end, str.isdecimal)
    ]
    return [
        span for span in found if not any(_joined(text, edge, _is_spaced_letter) for edge in span)
    ] or found


def answer_mentions(answer: Answer, text: str, language: str | None) -> list[list[Span]]:
    """Return the occurrences in `text` of each of the answer's texts.

    A number is matched by its value, and a date with either its day or its month first.
    """
    first = answer["texts"][0]
    if answer["type"] == "number" and PLAIN_NUMBER.fullmatch(first):
        numbers, unit = find_numbers(text, language, False), answer.get("unit", 1)
        return [[(one.start, one.end) for one in numbers if one.in_unit(unit) == Decimal(first)]]
    if answer["type"] == "date":
        return [
            mentions(first, text) or mentions(re.sub(r"^(\d\d?) (\D\S*)", r"\2 \1", first), text)
        ]
    return [mentions(phrase, text) for phrase in answer["texts"]]


def _joined(text: str, place: int, alike: Callable[[str], bool]) -> bool:
    return 0 < place < len(text) and alike(text[place - 1]) and alike(text[place])


def _is_spaced_letter(character: str) -> bool:
    return character.isalnum() and not UNSPACED.match(character)
