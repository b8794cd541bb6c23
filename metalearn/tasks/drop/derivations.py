"""Every way in which the number-aware heads can reach a question's gold answers.

A window's targets are a table. It has a row for each derivation, and rows that list what the heads
choose among: the bounds of the two texts, and the operands.
"""

from collections.abc import Iterator
from decimal import Decimal
from enum import IntEnum

import numpy as np

from metalearn.data.examples import Example
from metalearn.tasks.drop.mentions import answer_mentions
from metalearn.tasks.drop.reader import PLAIN_NUMBER
from metalearn.tasks.drop.sums import CONSTANTS, FORMS, MOST_TERMS, operands, sums_of_size
from metalearn.tasks.numbers import find_numbers
from metalearn.tasks.qa.windows import PASSAGE, QUESTION, Tokens

COUNTS = 10
MOST_SPANS = 12
NUMBERS_IN_A_TOKEN = 2  # XLM-R has one token for a score like 4-0
WIDTH = 1 + MOST_TERMS + 1


class Entry(IntEnum):
    """The type of a table's row, stored in its first column.

    The values below BOUNDS are also the classes of the head that picks how to answer. Each comment
    describes the row's other columns.
    """

    PASSAGE_SPAN = 0  # first token, last token
    QUESTION_SPAN = 1  # the same
    TAGS = 2  # first token, last token, which gold span it is a mention of
    COUNT = 3  # the count
    # SUM + i is a sum of FORMS[i]: whether the answer is negative, then each operand's slot.
    SUM = 4
    ELSEWHERE = SUM + len(FORMS)  # none: the answer is not in this window
    # Always the first row: the question's first and last token, then the passage's.
    BOUNDS = ELSEWHERE + 1
    # Its slot among the operands' logits, and its index among the passage's operands.
    OPERAND = BOUNDS + 1


class Derivations:
    """Finds the derivations of one question's gold answers, and lists them for any window."""

    def __init__(self, example: Example, whole: Tokens, language: str | None) -> None:
        self.values = operands(example.first, example.second, language)
        numbers = find_numbers(example.second, language)
        passage = np.flatnonzero(whole.parts == PASSAGE)
        firsts = whole.characters[passage, 1].searchsorted(
            [number.start for number in numbers], "right"
        )
        self._number_places = np.append(passage, len(whole.ids))[firsts]
        self._sizes: set[Decimal] = set()
        self._spans: list[list[list[tuple[int, int, int]]]] = []
        """For each answer and each of its texts, the part and places of every mention."""
        for answer in example.gold or []:
            if answer["type"] == "number" and PLAIN_NUMBER.fullmatch(answer["texts"][0]):
                self._sizes.add(Decimal(answer["texts"][0]))
                continue
            found: list[list[tuple[int, int, int]]] = [[] for _ in answer["texts"]]
            for part, text in ((PASSAGE, example.second), (QUESTION, example.first)):
                for places, spans in zip(
                    found, answer_mentions(answer, text, language), strict=True
                ):
                    places += [
                        (part, *tokens) for span in spans if (tokens := whole.covering(part, *span))
                    ]
            self._spans.append(found)

    def table(self, window: Tokens) -> np.ndarray:
        """Return the window's targets: one row of WIDTH integers for each `Entry`."""
        slots = self._slots(window)
        derivations = sorted({*self._sums(slots), *self._single_spans(window)}) + self._tags(window)
        rows = [
            (Entry.BOUNDS, *window.bounds(QUESTION), *window.bounds(PASSAGE)),
            *((Entry.OPERAND, slot, index) for index, slot in slots.items()),
            *(derivations or [(Entry.ELSEWHERE,)]),
        ]
        return np.array([row + (0,) * (WIDTH - len(row)) for row in rows], np.int32)

    def _slots(self, window: Tokens) -> dict[int, int]:
        """Map the index of each operand in the window to its slot among the operands' logits.

        The constants have the first slots, and then each token has two.
        """
        slots = {index: index for index in range(len(CONSTANTS))}
        tokens = window.places.searchsorted(self._number_places).clip(max=len(window.places) - 1)
        ranks = np.arange(len(tokens)) - self._number_places.searchsorted(self._number_places)
        for number in np.flatnonzero(
            (window.places[tokens] == self._number_places) & (ranks < NUMBERS_IN_A_TOKEN)
        ):
            slots[len(CONSTANTS) + int(number)] = int(
                len(CONSTANTS) + tokens[number] * NUMBERS_IN_A_TOKEN + ranks[number]
            )
        return slots

    def _sums(self, slots: dict[int, int]) -> Iterator[tuple[int, ...]]:
        values, in_order = tuple(self.values[index] for index in slots), list(slots.values())
        for size in self._sizes:
            if size in range(COUNTS):
                yield Entry.COUNT, int(size)
            for form, *chosen in sums_of_size(size, values):
                yield Entry.SUM + form, size < 0, *(in_order[index] for index in chosen)

    def _single_spans(self, window: Tokens) -> Iterator[tuple[int, ...]]:
        for part, first, last in (
            mention for texts in self._spans if len(texts) == 1 for mention in texts[0]
        ):
            if tokens := window.holding((first, last)):
                yield Entry.PASSAGE_SPAN if part == PASSAGE else Entry.QUESTION_SPAN, *tokens

    def _tags(self, window: Tokens) -> list[tuple[int, ...]]:
        """Return the TAGS rows of the first multi-span answer whose spans are all in the window.

        Where mentions overlap, the longest is kept.
        """
        for texts in (texts for texts in self._spans if 1 < len(texts) <= MOST_SPANS):
            held = [
                (*tokens, which)
                for which, found in enumerate(texts)
                for _, first, last in found
                if (tokens := window.holding((first, last)))
            ]
            kept: list[tuple[int, int, int]] = []
            for first, last, which in sorted(held, key=lambda mention: mention[0] - mention[1]):
                if all(last < start or end < first for start, end, _ in kept):
                    kept.append((first, last, which))
            if len({which for *_, which in kept}) == len(texts):
                return [(Entry.TAGS, *mention) for mention in sorted(kept)]
        return []
