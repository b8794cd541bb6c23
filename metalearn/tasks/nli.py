"""Natural language inference: does a premise entail a hypothesis, contradict it, or neither?"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metalearn.config.settings import ReadOptions
from metalearn.data.examples import Example
from metalearn.data.headers import starts_with_names
from metalearn.data.schema import Schema
from metalearn.data.tables import Record
from metalearn.errors import UserError
from metalearn.model.description import Head
from metalearn.tasks.base import Files
from metalearn.tasks.classification import (
    FIRST_OF_A_PAIR,
    LABEL_COLUMNS,
    NLI_LABELS,
    SECOND_OF_A_PAIR,
    Classification,
    plain,
)

TWO_LABELS = ("entailment", "not_entailment")
_SPELLINGS = {
    "entailment": ("e", "entails", "entail"),
    "neutral": ("n",),
    "contradiction": ("c", "contradictory", "contradicts", "contradict"),
    "not_entailment": (
        "not entailment",
        "not-entailment",
        "non-entailment",
        "non_entailment",
        "non entailment",
    ),
}
LABEL_OF = {
    spelling: label for label, others in _SPELLINGS.items() for spelling in (label, *others)
}
"""The label that each spelling stands for."""
# FarsTail marks the test pairs that a model gets wrong if it reads only the hypothesis, or only
# counts shared words.
_HARD = ("hypothesis", "overlap")
_NO_GOLD = ("", "-", "xx", "hidden")


def _is_pairs_then_label(rows: list[list[str]]) -> bool:
    """Whether the first rows of a file are data, and not a header that is not known."""
    labels = [plain(row[2]) for row in rows if len(row) > 2]
    if not labels or not labels[0]:
        return not starts_with_names([row[:2] for row in rows])
    if labels.count(labels[0]) > 1:
        return True
    is_spelt_out = [label in LABEL_OF or label in _NO_GOLD for label in labels]
    if is_spelt_out[0]:  # unless it is a column named `entailment`, of yes and no
        return len(rows) == 1 or any(is_spelt_out[1:]) or not starts_with_names(rows)
    if labels[0].removeprefix("-").isdecimal():
        return True
    return not any(is_spelt_out) and not starts_with_names(rows) and starts_with_names([labels])


class NLI(Classification):
    """Classification of pairs with NLI's three labels, or with entailment and not_entailment."""

    name, version, labels = "nli", 4, NLI_LABELS
    text_fields = ("premise", "hypothesis")
    no_gold, needs_pairs = _NO_GOLD, True
    schema = Schema(
        names={
            # In QNLI, a sentence entails a question if it answers it.
            "premise": [*FIRST_OF_A_PAIR, "sentence", "text", "context"],
            "hypothesis": [*SECOND_OF_A_PAIR, "question"],
            "label": LABEL_COLUMNS,
            "language": ["language", "lang"],
            **{f"hard_{bias}": [f"hard({bias})"] for bias in _HARD},
        },
        order=[*text_fields, "label"],
        required=[*text_fields, "label"],
        is_data=_is_pairs_then_label,
    )

    def read_unlabelled(
        self, path: Path, options: ReadOptions, language: str | None
    ) -> Iterator[Example]:
        """A single text has no hypothesis, and serves only to make pairs from."""
        if options.has_no_hypothesis:
            columns = {
                "text" if field == "premise" else field: name
                for field, name in options.columns.items()
                if field != "hypothesis"
            }
            as_texts = options.model_copy(update={"columns": columns})
            return Classification().read_unlabelled(path, as_texts, language)
        pairs = self.read(path, options, language, with_gold=False)
        try:
            first = list(itertools.islice(pairs, 1))
        except UserError as error:
            advice = "For single texts, give this source `columns: {hypothesis: null}`"
            raise UserError(f"{error}. {advice}") from None
        return itertools.chain(first, pairs)

    def find_labels(self, files: Files, language: str | None) -> tuple[str, ...]:
        """The first label other than entailment shows whether a task has two labels."""
        if type(self).labels == NLI_LABELS:
            for name in self.label_names(files, language):
                if (label := LABEL_OF.get(plain(name))) != "entailment":
                    return TWO_LABELS if label == "not_entailment" else ()
        return ()

    def choose_head(self, heads: Sequence[Head]) -> Head | None:
        """A three-label head can answer a two-label task too."""
        own = super().choose_head(heads)
        if own is None and self.labels == TWO_LABELS:
            return NLI().choose_head(heads)
        return own

    def outputs_of_head(self, logits: np.ndarray, head: Head) -> np.ndarray:
        if len(head.labels) == len(self.labels):
            return super().outputs_of_head(logits, head)
        three = NLI().outputs_of_head(logits, head)
        return np.stack([three[:, 0], three[:, 1:].max(1)], axis=1)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        numbers = {plain(label): number for number, label in enumerate(self.labels)}
        if self.labels == TWO_LABELS:
            numbers |= {"neutral": 1, "contradiction": 1}
        return numbers | {
            spelling: numbers[label] for spelling, label in LABEL_OF.items() if label in numbers
        }

    def _meaning(self, prediction: Any) -> str:
        return plain(self.labels[self.label_number(prediction)])

    def _is_pair(self, example: Example) -> bool:
        return True

    def _is_empty(self, example: Example) -> bool:
        return not example.first or not example.second

    def _notes(self, record: Record) -> dict[str, Any] | None:
        hard = {
            bias: plain(record[f"hard_{bias}"]) in ("1", "true")
            for bias in _HARD
            if f"hard_{bias}" in record
        }
        return {"hard": hard} if hard else None

    def _unknown_label(self, label: str) -> str:
        if plain(label).removeprefix("-").isdecimal():
            advice = (
                "Numbering varies, so name the labels from 0 up, "
                f"as in `labels: [{', '.join(self.labels)}]`"
            )
        else:
            advice = (
                f"Expected {', '.join(self.labels[:-1])} or {self.labels[-1]}; "
                "map others with `labels: {YOURS: entailment}`"
            )
        return (
            f"unknown label {label[:60]!r}. {advice}. For other labels, set `kind: classification`"
        )
