"""Giving one of a task's labels to a text, or to a pair of texts."""

import functools
import itertools
import statistics
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
lazy from torch import Tensor

from metalearn.config.settings import Lengths, ReadOptions
from metalearn.data.examples import Example
from metalearn.data.languages import parse_language
from metalearn.data.schema import Schema
from metalearn.data.store import Encoded, TokenStore
from metalearn.data.tables import Record, TableReader
from metalearn.data.text import Lines, composed, in_words
from metalearn.data.workbook import SPREADSHEET_ERRORS
from metalearn.errors import UserError, suggestion
from metalearn.tasks.base import Files, TaskKind
from metalearn.tasks.by_word import tokenise_texts

NLI_LABELS = ("entailment", "neutral", "contradiction")
FIRST_OF_A_PAIR = [
    "premise",
    "sentence1",
    "sent1",
    "text_a",
    "s1",
    "sentence_a",
    "text1",
    "question1",
]
SECOND_OF_A_PAIR = [
    "hypothesis",
    "sentence2",
    "sent2",
    "hypo",
    "text_b",
    "s2",
    "sentence_b",
    "text2",
    "question2",
]
LABEL_COLUMNS = ["gold_label", "label", "gold", "labels", "entailment_label", "entailment_judgment"]
_MOST_LABELS = 10_000
_STRAY_MARKS = ".,;:"


def _is_text_then_label(rows: list[list[str]]) -> bool:
    """Whether the first rows of a file are data. An unknown header's last cell would not recur."""
    if not rows or any(len(row) != 2 for row in rows):
        return False
    texts, labels = zip(*rows, strict=True)
    return labels.count(labels[0]) > 1 and len(set(labels)) < len(set(texts))


@dataclass(frozen=True)
class _LabelledRow:
    """An example whose label is still text. `label` is None where there is no gold label."""

    place: str
    example: Example
    label: str | None


class Classification(TaskKind):
    """Classification with the labels that a task declares, or else that its training file has.

    A subclass may fix its own `labels`.
    """

    name, version, head, metric = "classification", 2, "classifier", "accuracy"
    text_fields = ("text", "text_pair")
    no_gold: tuple[str, ...] = ("",)
    """How files mark a row that has no label."""
    schema = Schema(
        names={
            "text": ["text", *FIRST_OF_A_PAIR, "sentence", "tweet", "review", "utterance"],
            "text_pair": ["text_pair", *SECOND_OF_A_PAIR, "question"],
            "label": [*LABEL_COLUMNS, "sentiment", "intent", "category", "topic"],
            "language": ["language", "lang"],
        },
        order=["text", "label"],
        required=["text", "label"],
        is_data=_is_text_then_label,
    )

    def read(
        self, path: Path, options: ReadOptions, language: str | None, with_gold: bool = True
    ) -> Iterator[Example]:
        table = self._table(path, options, with_gold)
        for row in self._rows(table, options, language, with_gold):
            example = row.example
            if with_gold and not example.skip:
                if row.label is None:
                    example.skip = "without a gold label"
                else:
                    example.gold = self._numbers.get(plain(row.label))
                    if example.gold is None:
                        raise table.error(row.place, self._unknown_label(row.label))
                    if self._is_empty(example):
                        example.skip = "with an empty sentence"
            yield example

    def read_unlabelled(
        self, path: Path, options: ReadOptions, language: str | None
    ) -> Iterator[Example]:
        """A .txt file that is no table has a text on each line."""
        try:
            return iter(list(super().read_unlabelled(path, options, language)))
        except UserError:
            if path.suffix != ".txt" or "\t" in Lines(path).first():
                raise
        return (Example(line.strip(), "") for line in Lines(path) if line.strip())

    def find_labels(self, files: Files, language: str | None) -> tuple[str, ...]:
        """Return the files' labels in a fixed order, so that tasks can share a head."""
        if type(self).labels:
            return ()
        spellings: dict[str, Counter[str]] = {}
        for label in self.label_names(files, language):
            spellings.setdefault(plain(label), Counter())[label] += 1
            if len(spellings) > _MOST_LABELS:
                raise UserError(
                    f"{files[0][0]} has over {_MOST_LABELS:,} different labels. "
                    "If another column holds them, name it with `columns: {label: NAME}`"
                )
        for label in spellings:
            bare = label.rstrip(_STRAY_MARKS)
            if bare != label and bare in spellings and not files[0][1].labels:
                raise UserError(
                    f"{files[0][0]} has the labels '{bare}' and '{label}'. "
                    "Correct one or, if they do differ, list all the labels in `labels`"
                )
        if spellings.keys() == set(NLI_LABELS):
            return NLI_LABELS
        return tuple(spellings[label].most_common(1)[0][0] for label in sorted(spellings))

    def label_names(self, files: Files, language: str | None) -> Iterator[str]:
        """The labels that each file declares or, where it declares none, the label of each row."""
        for path, options in files:
            table = self._table(path, options, with_gold=True)
            if declared := _declared_labels(table, options):
                yield from map(_as_written, filter(None, declared.values()))
            else:
                rows = self._rows(table, options, language, with_gold=True)
                yield from (row.label for row in rows if row.label is not None)

    @property
    def has_telling_names(self) -> bool:
        is_inference = "entailment" in map(plain, self.labels)
        return bool(self.labels) and not is_inference and all(map(in_words, self.labels))

    def label_number(self, label: Any) -> int:
        if plain(label) not in self._numbers:
            raise UserError(self._unknown_label(str(label)))
        return self._numbers[plain(label)]

    def _encode(
        self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths, language: str | None
    ) -> Encoded:
        texts = [
            (composed(one.first), composed(one.second))
            if self._is_pair(one)
            else composed(one.first)
            for one in examples
        ]
        ids, types = tokenise_texts(texts, tokenizer, lengths.max_length)
        labels = np.array([-1 if example.gold is None else example.gold for example in examples])
        arrays: dict[str, np.ndarray] = {
            "ids": np.fromiter(itertools.chain.from_iterable(ids), np.int32),
            "types": np.fromiter(itertools.chain.from_iterable(types), np.uint8),
            "lengths": np.array(list(map(len, ids))),
            "classes": labels,
            "targets": labels,
            "rows": np.array([example.row for example in examples]),
        }
        return Encoded(arrays, {one.row: one.notes for one in examples if one.notes})

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return -(logits.log_softmax(-1) * targets).sum(-1)
        return -logits.log_softmax(-1).gather(-1, targets[:, None]).squeeze(-1)

    @property
    def takes_soft_labels(self) -> bool:
        return type(self).losses is Classification.losses

    def decode(
        self, outputs: np.ndarray, store: TokenStore, abstain: bool | None = None
    ) -> list[dict[str, Any]]:
        odds = np.exp(outputs - outputs.max(-1, keepdims=True), dtype=np.float64)
        probabilities = (odds / odds.sum(-1, keepdims=True)).round(4).tolist()
        columns = store.rows.tolist(), store.classes.tolist(), outputs.argmax(-1).tolist()
        return [
            {
                "row": row,
                **({"gold": self.labels[gold]} if gold >= 0 else {}),
                "prediction": self.labels[predicted],
                "probabilities": dict(zip(self.labels, chances, strict=True)),
                **store.notes().get(row, {}),
            }
            for row, gold, predicted, chances in zip(*columns, probabilities, strict=True)
        ]

    def stated_gold(self, example: Example) -> str:
        return self.labels[example.gold]

    def as_gold(self, record: dict[str, Any]) -> int:
        return self.label_number(record["prediction"])

    def judge(self, prediction: Any, gold: Any, language: str | None) -> dict[str, float]:
        return {
            "accuracy": float(prediction is not None and self._meaning(prediction) == plain(gold))
        }

    def scores(self, records: Iterable[dict[str, Any]], language: str | None) -> dict[str, Any]:
        """Adds macro-F1: the mean over every label that is gold or predicted in some row."""
        listed = list(records)
        scores = super().scores(listed, language)
        if not listed:
            return scores
        right, either = Counter[str](), Counter[str]()
        pairs = Counter(
            (str(one["gold"]), None if one["prediction"] is None else str(one["prediction"]))
            for one in listed
        )
        for (gold, predicted), count in pairs.items():
            either[plain(gold)] += count
            if predicted is not None:
                either[self._meaning(predicted)] += count
                if self._meaning(predicted) == plain(gold):
                    right[plain(gold)] += count
        macro_f1 = statistics.fmean(2 * right[label] / count for label, count in either.items())
        return scores | {"macro_f1": 100 * macro_f1}

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        """The number of each label, by every spelling that files may have."""
        return {plain(label): number for number, label in enumerate(self.labels)}

    def _meaning(self, prediction: Any) -> str:
        """Normalise a predicted label for comparison. It need not occur in the gold file."""
        label = plain(prediction)
        if label not in self._numbers and label.rstrip(_STRAY_MARKS) in self._numbers:
            raise UserError(f"unknown label {label!r}, {suggestion(label, self.labels)}")
        return label

    def _is_pair(self, example: Example) -> bool:
        return bool(example.second)

    def _is_empty(self, example: Example) -> bool:
        return not example.first

    def _notes(self, record: Record) -> dict[str, Any] | None:
        return None

    def _unknown_label(self, label: str) -> str:
        return (
            f"unknown label {label[:60]!r}, {suggestion(label, self.labels)}. "
            "A task has the labels of its training file, unless `labels` lists them"
        )

    def _table(self, path: Path, options: ReadOptions, with_gold: bool) -> TableReader:
        required = [field for field in self.schema.required if with_gold or field != "label"]
        required += options.columns.keys() & set(self.text_fields) - set(required)
        return TableReader(path, self.schema.requiring(required), options)

    def _rows(
        self, table: TableReader, options: ReadOptions, language: str | None, with_gold: bool
    ) -> Iterator[_LabelledRow]:
        declared = _declared_labels(table, options) if with_gold else {}
        wanted = _languages_to_keep(table, language)
        for place, record in table:
            first, second = (
                table.text(place, record.get(field)).strip() for field in self.text_fields
            )
            example, label = Example(first, second, notes=self._notes(record)), None
            if wanted and plain(record.get("language")) not in wanted:
                example.skip = "in another language"
            elif not (with_gold or first or second):
                example.skip = table.without_text(place)
            elif with_gold:
                if isinstance(record.get("label"), list | dict):
                    raise table.error(place, "a row must have one label, and this has a list")
                label = _as_written(record.get("label"))
                label = declared.get(plain(label), label)
                if label in SPREADSHEET_ERRORS:
                    raise table.error(place, f"the label is a spreadsheet's error, {label}")
                if plain(label) in self.no_gold and plain(label) not in self._numbers:
                    label = None
            yield _LabelledRow(place, example, label)


def plain(label: Any) -> str:
    """A label in the form in which labels are compared."""
    return _as_written(label).casefold()


def _as_written(label: Any) -> str:
    # pandas and spreadsheets save a column of integers as floats, if it has a gap.
    text = "" if label is None else unicodedata.normalize("NFKC", str(label)).strip()
    whole = text.removesuffix(".0")
    return whole if whole.removeprefix("-").isdecimal() else text


def _declared_labels(table: TableReader, options: ReadOptions) -> dict[str, str | None]:
    """The name that each value stands for, by the task's `labels` or the file's own metadata."""
    stated = options.labels or table.label_names() or {}
    if isinstance(stated, dict):
        return {plain(value): name for value, name in stated.items()}
    if all(name.removeprefix("-").isdecimal() for name in stated):  # as in 1 to 5 stars
        return {name: name for name in stated}
    return {"-1": None} | {str(number): name for number, name in enumerate(stated)}


def _languages_to_keep(table: TableReader, language: str | None) -> set[str] | None:
    """The file's codes for the task's language, if it has a column with several."""
    first_row = itertools.islice(table, 1)
    if language is None or not any("language" in record for _, record in first_row):
        return None
    held = {plain(record.get("language")) for _, record in table} - {""}
    if len(held) < 2:
        return None
    ours = parse_language(language)
    same = {code for code in held if parse_language(code) == ours}
    if kept := same or {code for code in held if parse_language(code).agrees_with(ours)}:
        return kept
    raise UserError(
        f"{table.path} holds the languages {', '.join(sorted(held))}, and the task's is {language}"
    )
