"""The task kind for extractive question answering."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from metalearn.config.settings import Lengths, ReadOptions
from metalearn.data.examples import Example
from metalearn.data.store import Encoded, TokenStore
from metalearn.tasks.qa.metric import match
from metalearn.tasks.qa.reader import read_questions
from metalearn.tasks.qa.spans import SpanKind, chosen_text, span_targets
from metalearn.tasks.qa.windows import PASSAGE, best_windows, tokenise, window_arrays


class QA(SpanKind):
    """The `qa` task kind: SQuAD-style questions, which may be unanswerable."""

    name, version, metric, length_setting = "qa", 2, "f1", "qa_max_length"
    classes = ("answerable", "unanswerable")

    def read(
        self, path: Path, options: ReadOptions, language: str | None, with_gold: bool = True
    ) -> Iterator[Example]:
        return read_questions(path, options, with_gold)

    def _encode(
        self, examples: Sequence[Example], tokenizer: Any, lengths: Lengths, language: str | None
    ) -> Encoded:
        windows, targets, rows, notes = [], [], [], {}
        for example, whole in zip(examples, tokenise(examples, tokenizer), strict=True):
            start, text = example.gold[0] if example.gold else (0, "")
            answer = whole.covering(PASSAGE, start, start + len(text))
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
            abstain = any(note.get("gold") == [] for note in notes.values())
        for best, windows in best_windows(outputs[:, 2], store):
            # Windows that miss the answer rightly score "no answer" high, so the passage takes the
            # lowest of those scores.
            abstains = abstain and outputs[windows, 3].min() > outputs[best, 2]
            row = int(store.rows[best])
            shown = {key: value for key, value in notes[row].items() if key != "passage"}
            records.append(
                {
                    "row": row,
                    **shown,
                    "prediction": "" if abstains else chosen_text(outputs, store, best),
                }
            )
        return records

    def stated_gold(self, example: Example) -> list[str]:
        return [text for _, text in example.gold]

    def gold_class(self, example: Example) -> str:
        return "answerable" if example.gold else "unanswerable"

    def judge(self, prediction: Any, gold: Any, language: str | None) -> dict[str, float]:
        return (
            {"em": 0.0, "f1": 0.0} if prediction is None else match(str(prediction), gold, language)
        )
