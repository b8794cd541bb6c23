"""More unlabelled pairs, made from the text of those at hand.

A row with a single text stands for both halves of a pair. Nothing depends on a stage's seed, so a
teacher labels the new pairs once for all seeds.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
lazy import regex
lazy from sklearn.feature_extraction.text import TfidfVectorizer

from metalearn.data.examples import Text
from metalearn.tasks.swaps import WORD, Facts

_ROWS_SEARCHED = 4096


def fresh_pairs(rows: Sequence[Text], per_row: float) -> list[Text]:
    """Pair each hypothesis with the other premises that share most of its rare words.

    A premise at random would be plainly unrelated, and teach little.
    """
    blocks = itertools.batched(_as_pairs(rows), _ROWS_SEARCHED, strict=False)
    by_row = [pairs for block in blocks for pairs in _nearest(block, math.ceil(per_row))]
    return _take_in_turn(by_row, per_row)


def swapped_pairs(rows: Sequence[Text], per_row: float) -> list[Text]:
    """Replace a word that a pair's texts share: in the hypothesis alone, or in both texts."""
    pairs = _as_pairs(rows)
    facts = Facts(premise for premise, _ in pairs)
    by_row: list[list[Text]] = [[] for _ in pairs]
    for turn in range(math.ceil(per_row)):
        for number, pair in enumerate(pairs):
            if swap := facts.swap(pair):
                in_both = (number + turn) % 2
                by_row[number].append((swap.premise if in_both else pair[0], swap.hypothesis))
    return _take_in_turn(by_row, per_row)


def _as_pairs(rows: Sequence[Text]) -> list[Text]:
    return [(first or second, second or first) for first, second in rows]


def _nearest(pairs: Sequence[Text], count: int) -> Iterator[list[Text]]:
    """For each pair, its hypothesis with up to `count` other premises, the nearest first."""
    numbers = {premise: number for number, premise in enumerate(dict(pairs))}
    premises, hypotheses = list(numbers), [hypothesis for _, hypothesis in pairs]
    paired_with = defaultdict[str, list[int]](list)
    for premise, hypothesis in pairs:
        paired_with[hypothesis].append(numbers[premise])
    find_words = regex.compile(WORD).findall
    # The empty word keeps the vocabulary from being empty, which scikit-learn refuses.
    vectoriser = TfidfVectorizer(analyzer=lambda text: find_words(text.casefold()) or [""])
    of_premises = vectoriser.fit_transform(premises)
    likeness = (vectoriser.transform(hypotheses) @ of_premises.T).toarray()
    for hypothesis, scores in zip(hypotheses, likeness, strict=True):
        scores[paired_with[hypothesis]] = 0
        related = np.flatnonzero(scores)
        best = related[np.argsort(-scores[related], kind="stable")[:count]]
        yield [(premises[number], hypothesis) for number in best]


def _take_in_turn(by_row: list[list[Text]], per_row: float) -> list[Text]:
    """Every row's first pair, then every row's second, so that asking for more only adds pairs."""
    shuffled = random.Random(0).sample(by_row, len(by_row))
    turns = itertools.zip_longest(*shuffled)
    distinct = dict.fromkeys(pair for turn in turns for pair in turn if pair)
    return list(distinct)[: math.ceil(per_row * len(by_row))]
