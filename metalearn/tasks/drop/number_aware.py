"""DROP with heads that count, add and subtract, and tag several spans."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
lazy from torch import Tensor

from metalearn.data.examples import Example
from metalearn.data.store import TokenStore
from metalearn.tasks.drop.derivations import Derivations, Entry
from metalearn.tasks.drop.kind import Derived, DropKind
from metalearn.tasks.drop.sums import FORMS, operands, work_out
from metalearn.tasks.qa.spans import confidence
from metalearn.tasks.qa.windows import Tokens, best_windows, span_text
lazy from metalearn.tasks.drop.likelihood import best_derivation, log_likelihood


class NumberAwareDrop(DropKind):
    """The `drop` task kind, trained on the marginal likelihood of an answer's derivations."""

    name, head = "drop", "reasoning"

    def derive(
        self, example: Example, whole: Tokens, windows: list[Tokens], language: str | None
    ) -> Derived:
        derivations = Derivations(example, whole, language)
        tables = [derivations.table(window) for window in windows]
        answers = (
            _answer(
                way,
                choices,
                table,
                window.characters,
                example.first,
                example.second,
                derivations.values,
            )[0]
            for window, table in zip(windows, tables, strict=True)
            for way, choices in _gold_choices(table)
        )
        found = any(table[-1, 0] != Entry.ELSEWHERE for table in tables)
        cut = bool(example.gold) and len(windows[0].ids) < len(whole.ids)
        return Derived(
            tables, answers, found or (cut and derivations.table(whole)[-1, 0] != Entry.ELSEWHERE)
        )

    def target_arrays(self, targets: list[np.ndarray]) -> dict[str, np.ndarray]:
        return {"targets": np.array(list(map(len, targets))), "tables": np.concatenate(targets)}

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -log_likelihood(logits, targets.long())

    def summarise(self, logits: Tensor, targets: Tensor) -> Tensor:
        return best_derivation(logits, targets.long())

    def decode(
        self, outputs: np.ndarray, store: TokenStore, abstain: bool | None = None
    ) -> list[dict[str, Any]]:
        records = []
        for window, _ in best_windows(outputs[:, 0], store):
            note = store.notes()[store.rows[window]]
            way, *choices = (int(value) for value in outputs[window, 2:] if value >= 0)
            texts = note["question"], note["passage"]
            values = operands(*texts, note["language"]) if way >= Entry.SUM else ()
            table, characters = store.target(window), store.tokens("characters", window)
            answer, derivation = _answer(way, choices, table, characters, *texts, values)
            prediction = answer if len(answer) > 1 else answer[0]
            about = {"derivation": derivation, "confidence": confidence(outputs[window, 1])}
            records.append(self.record(store, window, prediction=prediction, **about))
        return records


def _answer(
    way: int,
    choices: Sequence[int],
    table: np.ndarray,
    characters: np.ndarray,
    question: str,
    passage: str,
    values: tuple[Decimal, ...],
) -> tuple[list[str], str]:
    """Return the texts that a derivation gives, and a description of the derivation."""
    if way == Entry.COUNT:
        return [str(choices[0])], f"a count of {choices[0]}"
    if way >= Entry.SUM:
        total, steps = work_out([way - Entry.SUM, *choices[1:]], bool(choices[0]), values)
        return [total], steps
    last_of_question = table[0, 2]
    texts = [
        span_text(question if first <= last_of_question else passage, characters, first, last)
        for first, last in zip(choices[::2], choices[1::2], strict=True)
    ]
    names = {
        Entry.PASSAGE_SPAN: "a span of the passage",
        Entry.QUESTION_SPAN: "a span of the question",
    }
    distinct = list({text.casefold(): text for text in texts}.values())
    return distinct, names.get(Entry(way), "tagged spans")


def _gold_choices(table: np.ndarray) -> Iterator[tuple[int, list[int]]]:
    """Yield a window's gold derivations as (way, choices), the form of a model's predictions."""
    index_of = dict(table[table[:, 0] == Entry.OPERAND, 1:3].tolist())
    tagged = {
        which: (first, last)
        for first, last, which in table[table[:, 0] == Entry.TAGS, 1:4].tolist()
    }
    if tagged:
        yield Entry.TAGS, [token for span in tagged.values() for token in span]
    for way, *columns in table.tolist():
        if Entry.SUM <= way < Entry.ELSEWHERE:
            slots = columns[1 : 1 + len(FORMS[way - Entry.SUM])]
            yield way, [columns[0], *(index_of[slot] for slot in slots)]
        elif way in (Entry.PASSAGE_SPAN, Entry.QUESTION_SPAN, Entry.COUNT):
            yield way, columns[:2]
