"""Fan and Tian's system: every answer is one span of the passage, as in SQuAD."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from metalearn.data.examples import Example
from metalearn.data.store import TokenStore
from metalearn.tasks.drop.kind import Derived, DropKind
from metalearn.tasks.drop.mentions import Span, answer_mentions
from metalearn.tasks.qa.spans import SpanKind, chosen_text, confidence, span_targets
from metalearn.tasks.qa.windows import PASSAGE, Tokens, best_windows, span_text


class SpanOnlyDrop(DropKind, SpanKind):
    """The `drop-span` task kind, which answers every question with one span of the passage."""

    name = "drop-span"

    def derive(
        self, example: Example, whole: Tokens, windows: list[Tokens], language: str | None
    ) -> Derived:
        span = answer_span(example, language)
        places = whole.covering(PASSAGE, *span) if span else None
        held = places and any(window.holding(places) for window in windows)
        answers = (
            [[span_text(example.second, whole.characters, *places)]] if places and held else []
        )
        return Derived(
            [np.array(span_targets(window, places)) for window in windows],
            answers,
            places is not None,
        )

    def target_arrays(self, targets: list[np.ndarray]) -> dict[str, np.ndarray]:
        return {"targets": np.stack(targets)}

    def decode(
        self, outputs: np.ndarray, store: TokenStore, abstain: bool | None = None
    ) -> list[dict[str, Any]]:
        chosen = (window for window, _ in best_windows(outputs[:, 2], store))
        return [
            self.record(
                store,
                window,
                prediction=chosen_text(outputs, store, window),
                confidence=confidence(outputs[window, 2] - outputs[window, 4]),
            )
            for window in chosen
        ]


def answer_span(example: Example, language: str | None) -> Span | None:
    """Return the first mention of the first gold text that occurs in the passage.

    For an answer of several spans, this is only one of them.
    """
    mentioned = (answer_mentions(answer, example.second, language) for answer in example.gold or [])
    return next((spans[0] for texts in mentioned for spans in texts if spans), None)


def as_squad(examples: Iterable[Example], language: str | None) -> dict[str, Any]:
    """Convert to SQuAD 2's layout. A question that no span answers is kept, marked impossible."""
    passages: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for example in examples:
        notes, span = example.notes or {}, answer_span(example, language)
        answers = [{"text": example.second[slice(*span)], "answer_start": span[0]}] if span else []
        question = {
            "id": notes.get("id", str(example.row)),
            "question": example.first,
            "answers": answers,
        }
        title = notes.get("passage_id", "")
        passages.setdefault((title, example.second), []).append(
            question | {"is_impossible": not span}
        )
    articles = [
        {"title": title, "paragraphs": [{"context": text, "qas": qas}]}
        for (title, text), qas in passages.items()
    ]
    return {"version": "v2.0", "data": articles}
