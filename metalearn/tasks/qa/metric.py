"""Exact match and token F1 between answers."""

import re
import string
import unicodedata
from collections import Counter

from metalearn.data.languages import UNSPACED, base_language
from metalearn.data.text import composed

# Writers of those scripts may mark the edge of a word with a zero-width space.
_UNSPACED_CHARACTER = re.compile(f"\u200b*({UNSPACED.pattern})\u200b*")
# Persian typists freely mix in the Arabic forms of two letters, other digits, and the half-space.
_PERSIAN = str.maketrans("يك۰۱۲۳۴۵۶۷۸۹٠١٢٣٤٥٦٧٨٩\u200c", "یک" + string.digits * 2 + " ")


def answer_tokens(text: str, language: str | None) -> list[str]:
    """Normalise an answer and split it into tokens.

    English, or no language, follows SQuAD's rules. Other languages lose all punctuation and keep
    their articles.
    """
    language = base_language(language)
    text = composed(text).lower().translate(dict.fromkeys(map(ord, string.punctuation)))
    if language in (None, "en"):
        return re.sub(r"\b(a|an|the)\b", " ", text).split()
    text = text.translate(_PERSIAN) if language == "fa" else text
    text = "".join(
        character for character in text if not unicodedata.category(character).startswith("P")
    )
    return _UNSPACED_CHARACTER.sub(r" \1 ", text).split()


def match(prediction: str, answers: list[str], language: str | None) -> dict[str, float]:
    """Score against the best gold answer. If there is none, only an empty prediction is right."""
    predicted = answer_tokens(prediction, language)
    golds = [tokens for answer in answers if (tokens := answer_tokens(answer, language))] or [[]]
    return {"em": float(predicted in golds), "f1": max(_f1(predicted, gold) for gold in golds)}


def _f1(predicted: list[str], gold: list[str]) -> float:
    if not predicted and not gold:
        return 1.0
    return 2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))
