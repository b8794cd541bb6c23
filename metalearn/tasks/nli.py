"""Natural language inference: does a premise entail a hypothesis, contradict it, or neither?"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
lazy from torch import Tensor

from metalearn.config.settings import Lengths, ReadOptions
from metalearn.data.examples import Example
from metalearn.data.schema import Schema
from metalearn.data.store import Encoded, TokenStore
from metalearn.data.tables import Record, TableReader
from metalearn.errors import UserError
from metalearn.tasks.base import TaskKind

# FarsTail marks the test pairs that a model reading the hypothesis alone, or counting shared words, gets wrong.
_HARD = ("hypothesis", "overlap")
_FIELDS = ["premise", "hypothesis", "label"]
_SCHEMA = Schema(
    names={
        "premise": ["premise", "sentence1", "sent1", "text_a", "s1"],
        "hypothesis": ["hypothesis", "sentence2", "sent2", "hypo", "text_b", "s2"],
        "label": ["gold_label", "label", "gold", "labels"],
        "language": ["language", "lang"],
        **{f"hard_{bias}": [f"hard({bias})"] for bias in _HARD},
    },
    order=_FIELDS,
    required=_FIELDS,
)
_SPELLINGS = (
    ("entailment", "e", "entails", "entail"),
    ("neutral", "n"),
    ("contradiction", "c", "contradictory", "contradicts", "contradict"),
)
_LABEL_OF = {
    spelling: label for label, spellings in enumerate(_SPELLINGS) for spelling in spellings
}
_NO_GOLD = ("", "-", "xx", "hidden")


class NLI(TaskKind):
    name, version, head, metric = "nli", 3, "classifier", "accuracy"
    labels = classes = tuple(spellings[0] for spellings in _SPELLINGS)

    def read(
        self, path: Path, options: ReadOptions, language: str | None, with_gold: bool = True
    ) -> Iterator[Example]:
        table = TableReader(path, _SCHEMA if with_gold else _SCHEMA.requiring(_FIELDS[:2]), options)
        meanings, wanted = (
            _label_meanings(table, options) if with_gold else {},
            _language_to_keep(table, language),
        )
        for place, record in table:
            premise, hypothesis = (
                table.text(place, record.get(field)).strip() for field in _FIELDS[:2]
            )
            example = Example(premise, hypothesis, notes=_hardness(record))
            if wanted and _text(record.get("language")) != wanted:
                example.skip = "in another language"
            elif with_gold:
                if (label := _text(record.get("label"))) not in meanings:
                    raise table.error(place, _unknown_label(record["label"]))
                example.gold = meanings[label]
                if example.gold is None:
                    example.skip = "without a gold label"
                elif not premise or not hypothesis:
                    example.skip = "with an empty sentence"
            yield example

    def label_number(self, label: Any) -> int:
        if _text(label) not in _LABEL_OF:
            raise UserError(
                f"unknown label {str(label)[:60]!r}. Expected entailment, neutral or contradiction"
            )
        return _LABEL_OF[_text(label)]

    def _encode(
        self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths, language: str | None
    ) -> Encoded:
        pairs = [example.first for example in examples], [example.second for example in examples]
        encoded = tokenizer(
            *pairs, truncation=True, max_length=lengths.max_length, return_attention_mask=False
        )
        ids = np.fromiter(itertools.chain.from_iterable(encoded["input_ids"]), np.int32)
        types = np.zeros(len(ids), np.uint8)
        if "token_type_ids" in encoded:
            types[:] = list(itertools.chain.from_iterable(encoded["token_type_ids"]))
        labels = np.array([-1 if example.gold is None else example.gold for example in examples])
        arrays: dict[str, Any] = {
            "ids": ids,
            "types": types,
            "lengths": np.array(list(map(len, encoded["input_ids"]))),
        }
        arrays |= {
            "classes": labels,
            "targets": labels,
            "rows": np.array([example.row for example in examples]),
        }
        return Encoded(
            arrays, {example.row: example.notes for example in examples if example.notes}
        )

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -logits.log_softmax(-1).gather(-1, targets[:, None]).squeeze(-1)

    def decode(
        self, outputs: np.ndarray, store: TokenStore, abstain: bool | None = None
    ) -> list[dict[str, Any]]:
        odds = np.exp(outputs - outputs.max(-1, keepdims=True), dtype=np.float64)
        probabilities = (odds / odds.sum(-1, keepdims=True)).round(4).tolist()
        rows = zip(
            store.rows.tolist(), store.classes, outputs.argmax(-1), probabilities, strict=True
        )
        return [
            {
                "row": row,
                **({"gold": self.labels[gold]} if gold >= 0 else {}),
                "prediction": self.labels[predicted],
                "probabilities": dict(zip(self.labels, chances, strict=True)),
                **store.notes().get(row, {}),
            }
            for row, gold, predicted, chances in rows
        ]

    def stated_gold(self, example: Example) -> str:
        return self.labels[example.gold]

    def judge(self, prediction: Any, gold: Any, language: str | None) -> dict[str, float]:
        return {
            "accuracy": float(
                prediction is not None and self.labels[self.label_number(prediction)] == gold
            )
        }


def _text(value: Any) -> str:
    # A column of integers with a gap in it is saved as floats by pandas and by spreadsheets.
    return "" if value is None else str(value).strip().casefold().removesuffix(".0")


def _hardness(record: Record) -> dict[str, Any] | None:
    hard = {
        bias: _text(record[f"hard_{bias}"]) in ("1", "true")
        for bias in _HARD
        if f"hard_{bias}" in record
    }
    return {"hard": hard} if hard else None


def _language_to_keep(table: TableReader, language: str | None) -> str | None:
    if language is None or not any(
        "language" in record for _, record in itertools.islice(table, 1)
    ):
        return None
    held = {_text(record.get("language")) for _, record in table} - {""}
    if len(held) < 2:
        return None
    if _text(language) not in held:
        raise UserError(
            f"{table.path} holds the languages {', '.join(sorted(held))}, and the task's is {language}"
        )
    return _text(language)


def _label_meanings(table: TableReader, options: ReadOptions) -> dict[str, int | None]:
    """What each label that the file may hold stands for. None is no gold label."""
    known: dict[str, int | None] = {**_LABEL_OF, **dict.fromkeys(_NO_GOLD)}
    stated = options.labels or table.label_names() or {}
    names: dict[Any, str | None] = (
        {-1: None, **dict(enumerate(stated))} if isinstance(stated, list) else stated
    )
    for name in names.values():
        if _text(name) not in known:
            raise UserError(
                f"{table.path}: '{name}' in its label names is not one of {', '.join(NLI.labels)}"
            )
    return known | {_text(label): known[_text(name)] for label, name in names.items()}


def _unknown_label(label: Any) -> str:
    if _text(label).removeprefix("-").isdecimal():
        advice = "Numbering varies, so name the labels from 0 up, as in `labels: [entailment, neutral, contradiction]`"
    else:
        advice = "Expected entailment, neutral or contradiction; map others with `labels: {YOURS: entailment}`"
    return f"unknown label {str(label)[:60]!r}. {advice}"
