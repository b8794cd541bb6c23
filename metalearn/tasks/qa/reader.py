"""Questions from SQuAD 1 and 2 files, and from rows in ParsiNLU's layout or the hub's."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metalearn.config.settings import ReadOptions
from metalearn.data.examples import Example
from metalearn.data.schema import Schema
from metalearn.data.tables import TableReader
from metalearn.errors import UserError

Answer = tuple[int, str]
"""Where it starts in the passage, and its text."""


def _squad_questions(document: Any, path: Path) -> list[tuple[str, Any]] | None:
    if not (isinstance(document, dict) and isinstance(document.get("data"), list)):
        return None
    questions: list[Any] = []
    for number, article in enumerate(document["data"], start=1):
        try:
            paragraphs = article["paragraphs"]
            questions += [
                {**question, "context": part["context"]}
                for part in paragraphs
                for question in part["qas"]
            ]
        except KeyError, TypeError:
            raise UserError(
                f"{path}, article {number}: expected SQuAD's paragraphs, each with context and qas"
            ) from None
    return [
        (f"question {question.get('id', number)}", question)
        for number, question in enumerate(questions, start=1)
    ]


_FIELDS = ["question", "passage", "answers"]
_SCHEMA = Schema(
    names={
        "question": ["question"],
        "passage": ["context", "passage"],
        "answers": ["answers"],
        "id": ["id", "qid"],
        "impossible": ["is_impossible"],
    },
    order=_FIELDS,
    required=_FIELDS,
    unpack=_squad_questions,
)


def read_questions(path: Path, options: ReadOptions, with_gold: bool) -> Iterator[Example]:
    """Yield examples whose gold is a list of answers, empty for an unanswerable question."""
    table = TableReader(path, _SCHEMA if with_gold else _SCHEMA.requiring(_FIELDS[:2]), options)
    for place, record in table:
        question = table.text(place, record.get("question")).strip()
        # The passage stays exactly as it is, because answers are found by their offsets in it.
        passage = table.text(place, record.get("passage"))
        example = Example(
            question, passage, notes={"id": str(record["id"])} if "id" in record else None
        )
        if with_gold:
            impossible = str(record.get("impossible")).lower() == "true"
            stated = [] if impossible else _answers(table, place, record.get("answers"))
            example.gold = [
                found for answer in stated or [] if (found := _located(answer, passage))
            ]
            if stated is None or (not stated and str(record.get("impossible")).lower() == "false"):
                example.skip = "without a gold answer"
            elif not question or not passage.strip():
                example.skip = "with an empty question or passage"
            elif stated and not example.gold:
                example.skip = "whose answer is not in the passage"
        yield example


def _answers(table: TableReader, place: str, answers: Any) -> list[Answer] | None:
    if answers is None:
        return None
    try:
        if isinstance(answers, dict):
            answers = zip(answers["answer_start"], answers["text"], strict=True)
        pairs = [
            (one["answer_start"], one["text"]) if isinstance(one, dict) else one for one in answers
        ]
        return [(int(start), str(text)) for start, text in pairs]
    except KeyError, TypeError, ValueError, OverflowError:
        raise table.error(
            place, "answers must be a list of {answer_start, text} or of [start, text]"
        ) from None


def _located(answer: Answer, passage: str) -> Answer | None:
    """Return the occurrence of the answer that is nearest to its stated offset, if there is one.

    Offsets drift when a passage is saved again in another form.
    """
    start, text = answer[0], answer[1].strip()
    starts = (
        [match.start() for match in re.finditer(f"(?={re.escape(text)})", passage)] if text else []
    )
    return (min(starts, key=lambda found: abs(found - start)), text) if starts else None
