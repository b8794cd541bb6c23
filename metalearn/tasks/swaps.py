"""NLI pairs made by rule, from a hypothesis with one of its facts replaced by another."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

lazy import regex

from metalearn.data.examples import Example, Text
from metalearn.tasks.nli import NLI

RULE_VERSION = 2
"""Swapped pairs are cached with the tokens, so raise this when the rule changes."""
# Indic vowels and Arabic diacritics are marks, and Persian joins a word's parts with a half-space.
WORD = r"[\p{L}\p{N}_][\p{L}\p{N}\p{M}_\u200c\u200d]*"
_ENTAILMENT, _NEUTRAL, _CONTRADICTION = map(
    NLI.labels.index, ("entailment", "neutral", "contradiction")
)
_TRIES = 20

Slot = tuple[str, str]
"""The preceding word, and a word's own shape. Words that share both tend to be interchangeable."""


@dataclass(frozen=True)
class Swap:
    """A pair in which one word has given way to another."""

    premise: str
    hypothesis: str
    source: str
    """The premise that the new word was taken from."""


class Facts:
    """The words of some premises, ready to stand in for each other."""

    def __init__(self, premises: Iterable[str]) -> None:
        self._word = regex.compile(WORD)
        self._counts = Counter[str]()
        in_slot = defaultdict[Slot, dict[str, str]](dict)
        for premise in dict.fromkeys(premises):
            for word, slot in self._words(premise):
                self._counts[word.casefold()] += 1
                in_slot[slot][word] = premise
        self._choices = {slot: list(words.items()) for slot, words in in_slot.items()}
        self._draws = random.Random(0)

    def swap(self, pair: Text) -> Swap | None:
        """Replace a word that both texts have by one that neither has, if there is one."""
        stated, claimed = ({word.casefold() for word in self._word.findall(text)} for text in pair)
        facts = [
            (word, slot)
            for word, slot in self._words(pair[1])
            if word.casefold() in stated and slot in self._choices
        ]
        if not facts:
            return None
        # A rare word is likelier to carry a fact.
        weights = [1 / self._counts[word.casefold()] for word, _ in facts]
        for word, slot in self._draws.choices(facts, weights, k=_TRIES):
            other, source = self._draws.choice(self._choices[slot])
            if other.casefold() not in stated | claimed:
                premise, hypothesis = (self._replace(text, word, other) for text in pair)
                return Swap(premise, hypothesis, source)
        return None

    def _replace(self, text: str, word: str, other: str) -> str:
        return self._word.sub(
            lambda found: other if found[0].casefold() == word.casefold() else found[0], text
        )

    def _words(self, text: str) -> Iterator[tuple[str, Slot]]:
        before = ""
        for word in self._word.findall(text):
            yield word, (before, _shape(word))
            before = word.casefold()


def swapped_facts(examples: Sequence[Example]) -> Iterator[Example]:
    """Yield three new pairs, one of each label, for each entailment with a fact to replace.

    All three share the new hypothesis, so it alone says nothing of the label.
    """
    facts = Facts(example.first for example in examples)
    for example in examples:
        if example.gold == _ENTAILMENT and (swap := facts.swap(example.text)):
            yield Example(swap.premise, swap.hypothesis, _ENTAILMENT)
            yield Example(swap.source, swap.hypothesis, _NEUTRAL)
            yield Example(example.first, swap.hypothesis, _CONTRADICTION)


def _shape(word: str) -> str:
    """Return a 0 for each digit of a number, A for a capitalised word, or else the last letter.

    The last letter hints at the part of speech.
    """
    if word.isdigit():
        return "0" * len(word)
    return "A" if word[0].isupper() else word[-1]
