"""NLI pairs made by rule, from an entailed hypothesis with one of its facts replaced by another."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from metalearn.data.examples import Example
from metalearn.tasks.nli import NLI

_WORD = re.compile(r"\w[\w\u200c]*")  # Persian joins the parts of a word with a half-space
_ENTAILMENT, _NEUTRAL, _CONTRADICTION = map(
    NLI.labels.index, ("entailment", "neutral", "contradiction")
)
_TRIES = 20

Slot = tuple[str, str]
"""The preceding word, and a word's own shape. Words that share both tend to be interchangeable."""


def swapped_facts(examples: Sequence[Example]) -> Iterator[Example]:
    """Yield three new pairs, one of each label, for each entailment with a fact to replace.

    All three share the new hypothesis, so it alone says nothing of the label. They are cached with
    the tokens, so a new rule needs a new `NLI.version`.
    """
    counts = Counter[str]()
    in_slot = defaultdict[Slot, dict[str, str]](dict)
    for premise in dict.fromkeys(example.first for example in examples):
        for word, slot in _words(premise):
            counts[word.casefold()] += 1
            in_slot[slot][word] = premise
    choices = {slot: list(words.items()) for slot, words in in_slot.items()}
    draws = random.Random(0)

    for example in (one for one in examples if one.gold == _ENTAILMENT):
        stated, claimed = (
            {word.casefold() for word in _WORD.findall(text)}
            for text in (example.first, example.second)
        )
        facts = [
            (word, slot)
            for word, slot in _words(example.second)
            if word.casefold() in stated and slot in choices
        ]
        if not facts:
            continue
        # A rare word is likelier to carry a fact.
        weights = [1 / counts[word.casefold()] for word, _ in facts]
        for word, slot in draws.choices(facts, weights, k=_TRIES):
            other, its_premise = draws.choice(choices[slot])
            if other.casefold() not in stated | claimed:
                hypothesis = _replace(example.second, word, other)
                yield Example(_replace(example.first, word, other), hypothesis, _ENTAILMENT)
                yield Example(its_premise, hypothesis, _NEUTRAL)
                yield Example(example.first, hypothesis, _CONTRADICTION)
                break


def _replace(text: str, word: str, other: str) -> str:
    return _WORD.sub(
        lambda found: other if found[0].casefold() == word.casefold() else found[0], text
    )


def _words(text: str) -> Iterator[tuple[str, Slot]]:
    before = ""
    for word in _WORD.findall(text):
        yield word, (before, _shape(word))
        before = word.casefold()


def _shape(word: str) -> str:
    """Return a 0 for each digit of a number, A for a capitalised word, or else the last letter.

    The last letter hints at the part of speech.
    """
    if word.isdigit():
        return "0" * len(word)
    return "A" if word[0].isupper() else word[-1]
