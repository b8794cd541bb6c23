"""Exact match and F1 between DROP answers: the official metric, and a language-aware one."""

import re
import string
from collections.abc import Sequence
from decimal import Decimal

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from metalearn.data.languages import base_language
from metalearn.tasks.drop.reader import PLAIN_NUMBER, Answer
from metalearn.tasks.numbers import find_numbers, plain
from metalearn.tasks.qa.metric import answer_tokens

Tokens = tuple[str, ...]
Match = tuple[float, float]
"""Exact match and F1."""

_PUNCTUATION = dict.fromkeys(map(ord, string.punctuation))
_ARTICLES = {
    "de": "der die das den dem des ein eine einen einem einer eines",
    "es": "el la los las un una unos unas",
    "fr": "le la les l un une des",
}


def official(prediction: Sequence[str], answers: Sequence[Answer]) -> Match:
    predicted = list(map(official_tokens, prediction))
    return _best(
        [compare(predicted, list(map(official_tokens, answer["texts"]))) for answer in answers]
    )


def language_aware(
    prediction: Sequence[str], answers: Sequence[Answer], language: str | None
) -> Match:
    """Score with numbers compared by value, in the language's format, and Chinese by character."""

    def tokens(answer: Answer) -> tuple[list[Tokens], list[Tokens]]:
        texts, numeric = answer["texts"], answer["type"] == "number"
        unit = answer.get("unit", 1)
        predicted = [_aware_tokens(text, language, numeric, unit) for text in prediction]
        if not (numeric and PLAIN_NUMBER.fullmatch(texts[0])):
            return predicted, [_aware_tokens(text, language, numeric, unit) for text in texts]
        # A gold number uses a decimal point in every language, and so does a prediction that
        # repeats it.
        gold: list[Tokens] = [(plain(Decimal(texts[0])),)]
        return gold if [text.strip() for text in prediction] == texts else predicted, gold

    return _best([compare(*tokens(answer)) for answer in answers])


def official_tokens(text: str) -> Tokens:
    tokens = []
    for piece in re.split("[ -]", text.lower()):
        piece = piece if _is_number(piece) else piece.translate(_PUNCTUATION)
        tokens += (
            [str(float(piece))]
            if _is_number(piece)
            else re.sub(r"\b(a|an|the)\b", " ", piece).split()
        )
    return tuple(tokens)


def _aware_tokens(text: str, language: str | None, numeric: bool, unit: int) -> Tokens:
    """Split an answer into normalised words and numbers.

    Number words count as numbers only if the gold is numeric, because names are full of them.
    """
    tokens, place = [], 0
    base = base_language(language)

    def words(part: str) -> list[str]:
        found = answer_tokens(re.sub("[-‐–—'’]" if base == "fr" else "[-‐–—]", " ", part), language)
        return [word for word in found if word not in _ARTICLES.get(base or "", "").split()]

    for number in find_numbers(text, language, numeric):
        tokens += [*words(text[place : number.start]), plain(number.in_unit(unit))]
        place = number.end
    return (*tokens, *words(text[place:]))


def _best(matches: list[Match]) -> Match:
    return max((em for em, _ in matches), default=0.0), max((f1 for _, f1 in matches), default=0.0)


def compare(predicted: list[Tokens], gold: list[Tokens]) -> Match:
    """Return exact match and F1 under the best pairing of spans. An unpaired span scores 0."""
    scores = np.array([[_f1(set(ours), set(theirs)) for ours in predicted] for theirs in gold])
    if min(scores.shape) > 1:
        total = scores[linear_sum_assignment(scores, maximize=True)].sum()
    else:
        total = scores.max(initial=0.0)
    exact = set(predicted) == set(gold) and len(predicted) == len(gold)
    return float(exact), float(np.round(total / max(scores.shape), 2))


def _f1(predicted: set[str], gold: set[str]) -> float:
    numbers = set(filter(_is_number, gold))
    if numbers and not numbers & predicted:
        return 0.0
    shared = len(predicted & gold)
    precision, recall = (shared / len(bag) if bag else 1.0 for bag in (predicted, gold))
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
