"""The task kind for extractive question answering."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metalearn.config.settings import Lengths, ReadOptions
from metalearn.data.examples import Example
from metalearn.data.languages import parse_language
from metalearn.data.store import Encoded, TokenStore
from metalearn.data.text import scalar_text
from metalearn.errors import UserError
from metalearn.tasks.qa.metric import match
from metalearn.tasks.qa.reader import Answer, read_questions
from metalearn.tasks.qa.spans import SpanKind, chosen_text, confidence, span_targets
from metalearn.tasks.qa.windows import PASSAGE, best_windows, tokenise, window_arrays

_SCRIPTS_SPLIT_SINCE_VERSION_2 = {
    "Thai",
    "Laoo",
    "Khmr",
    "Mymr",
    "Tibt",
    "Tale",
    "Talu",
    "Lana",
    "Yiii",
}


class QA(SpanKind):
    """The `qa` task kind: SQuAD-style questions, which may be unanswerable."""

    name, version, metric, length_setting = "qa", 3, "f1", "qa_max_length"
    classes = ("answerable", "unanswerable")

    def read(
        self, path: Path, options: ReadOptions, language: str | None, with_gold: bool = True
    ) -> Iterator[Example]:
        return read_questions(path, options, with_gold)

    def for_training(self, example: Example) -> Example:
        """An answer that is not in the passage counts in scoring, but cannot be pointed at."""
        if example.gold and not example.skip:
            example.gold = [answer for answer in example.gold if answer[0] is not None]
            if not example.gold:
                example.skip = "whose answer is not in the passage"
        return example

    def metric_version(self, language: str | None) -> int:
        return 2 if language and _was_scored_otherwise(language) else 1

    def _encode(
        self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths, language: str | None
    ) -> Encoded:
        windows, targets, rows, notes = [], [], [], {}
        for example, whole in zip(examples, tokenise(examples, tokenizer), strict=True):
            start, text = example.gold[0] if example.gold else (0, "")
            answer = None if start is None else whole.covering(PASSAGE, start, start + len(text))
            for window in whole.windows(lengths.qa_max_length, lengths.qa_overlap):
                windows.append(window)
                targets.append(span_targets(window, answer))
                rows.append(example.row)
            notes[example.row] = {**(example.notes or {}), "passage": example.second}
            if example.gold is not None:
                notes[example.row]["gold"] = self.stated_gold(example)
        return Encoded(window_arrays(windows, rows) | {"targets": np.array(targets)}, notes)

    def decode(
        self, outputs: np.ndarray, store: TokenStore, abstain: bool | None = None
    ) -> list[dict[str, Any]]:
        """Return one prediction record for each question.

        `abstain` allows an empty answer. By default it is on if the split has unanswerable
        questions.
        """
        notes, records = store.notes(), []
        if abstain is None:
            abstain = has_unanswerable(store)
        for best, windows in best_windows(outputs[:, 2], store):
            # Windows that miss the answer rightly score "no answer" high, so the passage takes the
            # lowest of those scores.
            doubtful = windows[outputs[windows, 3].argmin()]
            answer: dict[str, Any]
            if abstain and outputs[doubtful, 3] > outputs[best, 2]:
                answer = {"prediction": ""}
                log_probability = outputs[doubtful, 3] - outputs[doubtful, 4]
            else:
                answer = _span_answer(outputs, store, best)
                log_probability = outputs[best, 2] - outputs[best, 4]
            row = int(store.rows[best])
            shown = {key: value for key, value in notes[row].items() if key != "passage"}
            answer["confidence"] = confidence(log_probability)
            records.append({"row": row, **shown, **answer})
        return records

    def as_gold(self, record: dict[str, Any]) -> list[Answer]:
        return [(record["start"], record["prediction"])] if record["prediction"] else []

    def stated_gold(self, example: Example) -> list[str]:
        return [text for _, text in example.gold]

    def gold_class(self, example: Example) -> str:
        if not example.gold:
            return "unanswerable"
        return (
            "answerable" if example.gold[0][0] is not None else "not in the passage (scored only)"
        )

    def judge(self, prediction: Any, gold: Any, language: str | None) -> dict[str, float]:
        if prediction is None:
            return {"em": 0.0, "f1": 0.0}
        if isinstance(prediction, list) and len(prediction) < 2:
            prediction = prediction[0] if prediction else ""
        try:
            text = scalar_text(prediction)
        except TypeError:
            raise UserError("a prediction must be one text") from None
        return match(text, gold, language)


def has_unanswerable(store: TokenStore) -> bool:
    return any(note.get("gold") == [] for note in store.notes().values())


def _span_answer(outputs: np.ndarray, store: TokenStore, window: int) -> dict[str, Any]:
    text, passage = (
        chosen_text(outputs, store, window),
        store.notes()[store.rows[window]]["passage"],
    )
    earliest = store.tokens("characters", window)[int(outputs[window, 0]), 0]  # it may be a space
    return {"prediction": text, "start": passage.index(text, earliest)}


def _was_scored_otherwise(code: str) -> bool:
    """Version 1 of the metric knew `en` and `fa` by those codes alone, and fewer scripts."""
    language = parse_language(code)
    if language.base in ("en", "fa"):
        return code != language.base
    return language.likeliest().script in _SCRIPTS_SPLIT_SINCE_VERSION_2
