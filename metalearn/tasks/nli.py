"""Natural language inference: does a premise entail a hypothesis, contradict it, or neither?"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from metalearn.config.settings import Layout
from metalearn.data.examples import Examples
from metalearn.data.schema import Schema
from metalearn.data.store import TokenStore
from metalearn.data.tables import Table, read_table
from metalearn.errors import UserError
from metalearn.tasks.base import TaskKind

if TYPE_CHECKING:
    from torch import Tensor

SCHEMA = Schema(
    names={
        "premise": ["premise", "sentence1", "sent1", "text_a", "s1"],
        "hypothesis": ["hypothesis", "sentence2", "sent2", "hypo", "text_b", "s2"],
        "label": ["gold_label", "label", "gold", "labels"],
        "language": ["language", "lang"],
    },
    required=["premise", "hypothesis", "label"],
)
_SPELLINGS = (
    ("entailment", "e", "entails", "entail"),
    ("neutral", "n"),
    ("contradiction", "c", "contradictory", "contradicts", "contradict"),
)
_LABEL_OF = {spelling: label for label, spellings in enumerate(_SPELLINGS) for spelling in spellings}
_NO_GOLD = ("", "-", "xx", "hidden")


class NLI(TaskKind):
    version = 1
    labels = tuple(spellings[0] for spellings in _SPELLINGS)
    metric = "accuracy"

    def read(self, path: Path, layout: Layout, language: str | None, into: Examples) -> None:
        table = read_table(path, SCHEMA, layout)
        meanings = _label_meanings(table, layout)
        wanted = _language_to_keep(table, language)
        for number, record in table.rows:
            if wanted and _text(record["language"]) != wanted:
                into.skipped["in another language"] += 1
                continue
            label = _text(record.get("label"))
            if label not in meanings:
                raise table.error(number, _unknown_label(record["label"]))
            premise, hypothesis = (_sentence(table, number, record[field]) for field in ("premise", "hypothesis"))
            if (meaning := meanings[label]) is None:
                into.skipped["without a gold label"] += 1
            elif not premise or not hypothesis:
                into.skipped["with an empty sentence"] += 1
            else:
                into.add(premise, hypothesis, meaning)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return -logits.log_softmax(-1).gather(-1, labels[:, None]).squeeze(-1)

    def scores(self, logits: np.ndarray, store: TokenStore) -> dict[str, float]:
        return {"n": len(store), "accuracy": 100 * float(np.mean(logits.argmax(-1) == store.labels))}

    def predictions(self, logits: np.ndarray, store: TokenStore) -> list[dict[str, Any]]:
        odds = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
        probabilities = (odds / odds.sum(-1, keepdims=True)).round(4).tolist()
        return [
            {
                "row": row,
                "gold": self.labels[gold],
                "prediction": self.labels[predicted],
                "probabilities": dict(zip(self.labels, chances, strict=True)),
            }
            for row, gold, predicted, chances in zip(
                store.rows.tolist(), store.labels, logits.argmax(-1), probabilities, strict=True
            )
        ]


def _text(value: Any) -> str:
    # A column of integers with a gap in it is saved as floats by pandas and by spreadsheets.
    return "" if value is None else str(value).strip().casefold().removesuffix(".0")


def _sentence(table: Table, number: int, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise table.error(number, f"a sentence must be text, not {type(value).__name__}")
    text = "" if value is None else str(value).strip()
    try:
        text.encode()
    except UnicodeEncodeError:
        raise table.error(number, "a sentence holds half of a \\u escape pair") from None
    return text


def _language_to_keep(table: Table, language: str | None) -> str | None:
    held = {_text(record.get("language")) for _, record in table.rows} - {""}
    if language is None or len(held) < 2:
        return None
    if _text(language) not in held:
        raise UserError(f"{table.path} holds the languages {', '.join(sorted(held))}, and the task's is {language}")
    return _text(language)


def _label_meanings(table: Table, layout: Layout) -> dict[str, int | None]:
    """What each label that the file may hold stands for. None is no gold label."""
    known: dict[str, int | None] = {**_LABEL_OF, **dict.fromkeys(_NO_GOLD)}
    stated = layout.labels or table.label_names or {}
    names: dict[Any, str | None] = {-1: None, **dict(enumerate(stated))} if isinstance(stated, list) else stated
    for name in names.values():
        if _text(name) not in known:
            raise UserError(f"{table.path}: '{name}' in its label names is not one of {', '.join(NLI.labels)}")
    return known | {_text(label): known[_text(name)] for label, name in names.items()}


def _unknown_label(label: Any) -> str:
    if _text(label).removeprefix("-").isdecimal():
        advice = "Numbering varies, so name the labels from 0 up, as in `labels: [entailment, neutral, contradiction]`"
    else:
        advice = "Expected entailment, neutral or contradiction; map others with `labels: {YOURS: entailment}`"
    return f"unknown label {str(label)[:60]!r}. {advice}"
