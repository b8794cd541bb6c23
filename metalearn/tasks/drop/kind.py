"""What the two DROP task kinds share: reading, encoding, prediction records and scoring."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from metalearn.config.settings import Lengths, ReadOptions
from metalearn.data.examples import Example
from metalearn.data.holdout import passage_keys
from metalearn.data.languages import base_language
from metalearn.data.store import Encoded, TokenStore
from metalearn.data.text import composed
from metalearn.errors import UserError
from metalearn.tasks.base import TaskKind
from metalearn.tasks.drop.metric import language_aware, official
from metalearn.tasks.drop.reader import ANSWER_TYPES, Answer, as_answer, read_questions
from metalearn.tasks.numbers import find_numbers
from metalearn.tasks.qa.windows import Tokens, tokenise, window_arrays

ERRORS = ("cut off", "out of reach", "partly right", "another type", "wrong choice")
_METRICS: dict[str, Callable[[list[str], Any, str | None], tuple[float, float]]] = {
    "official": lambda texts, gold, _: official(texts, gold),
    "aware": language_aware,
}
_ONLY_FOR_DECODING = ("question", "passage", "language")


@dataclass(frozen=True)
class Derived:
    """The training targets for one question, and the answers that they lead to."""

    targets: list[np.ndarray]
    """One array for each window."""
    answers: Iterable[list[str]]
    """The answer that each derivation in the windows would give, if the model chose it."""
    in_whole: bool
    """Whether there is a derivation before the passage is cut into windows."""


class DropKind(TaskKind):
    """Base class of the DROP task kinds. A subclass decides how answers become targets."""

    version, metric, length_setting = 3, "f1", "drop_max_length"
    classes, has_passages = ANSWER_TYPES, True

    @abstractmethod
    def derive(
        self, example: Example, whole: Tokens, windows: list[Tokens], language: str | None
    ) -> Derived: ...

    @abstractmethod
    def target_arrays(self, targets: list[np.ndarray]) -> dict[str, np.ndarray]: ...

    def read(
        self, path: Path, options: ReadOptions, language: str | None, with_gold: bool = True
    ) -> Iterator[Example]:
        return read_questions(path, options, language, with_gold)

    def metric_version(self, language: str | None) -> int:
        """Version 1 read the scale words and digit groups of only a few languages."""
        return 1 if language in (None, "en", "de", "fr", "zh", "fa") else 2

    def _encode(
        self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths, language: str | None
    ) -> Encoded:
        windows, targets, notes = [], [], {}
        rows: list[int] = []
        classes: list[int] = []
        keys: list[tuple[int, int]] = []
        for example, whole in zip(examples, tokenise(examples, tokenizer), strict=True):
            own = whole.windows(lengths.drop_max_length, lengths.qa_overlap)
            derived = self.derive(example, whole, own, language)
            note = {
                **(example.notes or {}),
                "question": example.first,
                "passage": example.second,
                "language": language,
            }
            if example.gold:
                note |= {"gold": example.gold, "reach": _reach(derived, example.gold, language)}
            notes[example.row] = note
            windows += own
            targets += derived.targets
            rows += [example.row] * len(own)
            classes += [0 if note.get("reach") in ("exact", "partial") else -1] * len(own)
            keys += [passage_keys(example.second, note.get("passage_id"))] * len(own)
        arrays = window_arrays(windows, rows) | {
            "classes": np.array(classes),
            "passages": np.array(keys),
        }
        return Encoded(arrays | self.target_arrays(targets), notes)

    def record(self, store: TokenStore, window: int, **answer: Any) -> dict[str, Any]:
        row = int(store.rows[window])
        return {
            "row": row,
            **{k: v for k, v in store.notes()[row].items() if k not in _ONLY_FOR_DECODING},
            **answer,
        }

    def stated_gold(self, example: Example) -> Any:
        return example.gold

    def as_gold(self, record: dict[str, Any]) -> list[Answer]:
        answer = as_answer(record["prediction"])
        return [answer] if answer and answer["texts"][0] else []

    def gold_class(self, example: Example) -> str:
        return str(example.gold[0]["type"]) if example.gold else "no answer"

    def show(self, answer: Any) -> str:
        texts = (
            answer[0]["texts"]
            if isinstance(answer, list) and answer and isinstance(answer[0], dict)
            else answer
        )
        return "; ".join(_texts(texts))

    def judge(self, prediction: Any, gold: Any, language: str | None) -> dict[str, float]:
        """Score one prediction with both metrics.

        `em` and `f1` repeat the official metric in English, and the language-aware one elsewhere.
        """
        both = {
            name: (0.0, 0.0) if prediction is None else metric(_texts(prediction), gold, language)
            for name, metric in _METRICS.items()
        }
        named = {
            f"{name}_{key}": x
            for name, pair in both.items()
            for key, x in zip(("em", "f1"), pair, strict=True)
        }
        return {key: named[f"{default_metric(language)}_{key}"] for key in ("em", "f1")} | named

    def scores(self, records: Iterable[dict[str, Any]], language: str | None) -> dict[str, Any]:
        """Return mean scores and error counts, overall and for each type of answer.

        `expressible` is the share of gold answers that the model's heads can produce exactly.
        """
        totals = {name: Counter[str]() for name in ("all", *ANSWER_TYPES)}
        errors = {name: Counter[str]() for name in totals}
        for record in records:
            judged = self.judge(record["prediction"], record["gold"], language)
            if "reach" in record:
                judged["expressible"] = record["reach"] == "exact"
            for name in ("all", record["gold"][0]["type"]):
                totals[name].update({"n": 1, **judged})
                if not judged["em"]:
                    errors[name][_error(record, judged["f1"], language)] += 1
        scores = {
            name: self.in_percent(total)
            | {"errors": {key: errors[name][key] for key in ERRORS if errors[name][key]}}
            for name, total in totals.items()
            if total
        }
        return scores.pop("all") | {"by_type": scores} if scores else {}


def default_metric(language: str | None) -> str:
    return "official" if base_language(language) in (None, "en") else "aware"


def _texts(prediction: Any) -> list[str]:
    texts = prediction if isinstance(prediction, list) else [prediction]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise UserError("a prediction must be a text or a list of texts")
    return [composed(str(text)) for text in texts]


def _reach(derived: Derived, gold: Any, language: str | None) -> str:
    """Return how near the derivations get to the gold: exact, partial, cut off or none."""
    reach = "cut off" if derived.in_whole else "none"
    for texts in derived.answers:
        exact, _ = _METRICS[default_metric(language)](texts, gold, language)
        if exact:
            return "exact"
        reach = "partial"
    return reach


def _error(record: dict[str, Any], f1: float, language: str | None) -> str:
    """Return which of the ERRORS describes a prediction that is not an exact match."""
    reach = record.get("reach", "exact")
    if reach in ("cut off", "none"):
        return "cut off" if reach == "cut off" else "out of reach"
    if f1:
        return "partly right"
    text = " ".join(_texts(record["prediction"] or ""))
    is_number = any(
        number.end - number.start >= len(text.strip()) / 2
        for number in find_numbers(text, language)
    )
    asked = record["gold"][0]["type"]
    return (
        "another type" if asked != "date" and is_number != (asked == "number") else "wrong choice"
    )
