"""Contradictions made by rule: an entailed hypothesis, with one of its facts replaced by another."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from metalearn.data.examples import Example
from metalearn.tasks.nli import NLI

_WORD = re.compile(r"\w[\w\u200c]*")  # Persian joins the parts of a word with a half-space
_ENTAILMENT, _CONTRADICTION = map(NLI.labels.index, ("entailment", "contradiction"))
_TRIES = 20

Slot = tuple[str, str]
"""The word before, and a word's own shape. Words that share both tend to be of one sort."""


def swapped_facts(examples: Sequence[Example]) -> Iterator[Example]:
    """At most one for each entailment. They are cached with the tokens, so a new rule needs a new `NLI.version`."""
    counts, in_slot = Counter[str](), defaultdict[Slot, dict[str, None]](dict)
    for premise in dict.fromkeys(example.first for example in examples):
        for word, slot in _words(premise):
            counts[word[0].casefold()] += 1
            in_slot[slot][word[0]] = None
    choices, draws = {slot: list(words) for slot, words in in_slot.items()}, random.Random(0)

    for example in (one for one in examples if one.gold == _ENTAILMENT):
        premise, hypothesis = (set(_WORD.findall(text.casefold())) for text in (example.first, example.second))
        facts = [(word, slot) for word, slot in _words(example.second) if word[0].casefold() in premise]
        # The rarer a word, the likelier that it carries a fact.
        weights = [1 / max(1, counts[word[0].casefold()]) for word, _ in facts]
        for word, slot in draws.choices(facts, weights, k=_TRIES) if facts else []:
            other = draws.choice(choices.get(slot, [word[0]]))
            if other.casefold() not in premise | hypothesis:
                changed = example.second[: word.start()] + other + example.second[word.end() :]
                yield Example(example.first, changed, _CONTRADICTION)
                break


def _words(text: str) -> Iterator[tuple[re.Match[str], Slot]]:
    before = ""
    for word in _WORD.finditer(text):
        yield word, (before, _shape(word[0]))
        before = word[0].casefold()


def _shape(word: str) -> str:
    """A number's length, a name, or else the last letter, which hints at the part of speech."""
    return "0" * len(word) if word.isdigit() else "A" if word[0].isupper() else word[-1]
