"""Questions with their passages and answer spans, from SQuAD's layout and others like it."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metalearn.config.settings import ReadOptions
from metalearn.data.examples import Example
from metalearn.data.nested import answer_cell, as_list
from metalearn.data.schema import Schema
from metalearn.data.tables import Record, TableReader
from metalearn.data.text import composed, scalar_text

Answer = tuple[int | None, str]
"""Where it starts in the passage, if that is known, and its text."""

QUESTION_NAMES = ["question", "question_text", "query_text", "query"]
PASSAGE_NAMES = ["context", "passage", "context_text", "paragraph"]
_FIELDS = ["question", "passage", "answers"]
SCHEMA = Schema(
    names={
        "question": QUESTION_NAMES,
        "passage": PASSAGE_NAMES,
        "answers": ["answers", "answer", "answer_text"],
        "start": ["answer_start"],
        "id": ["id", "qid", "query_id", "question_id"],
        "impossible": ["is_impossible"],
    },
    order=_FIELDS,
    required=_FIELDS,
    nesting=["paragraphs", "qas"],
)
_FORMS = "answers must be a list of texts, of {answer_start, text} or of [start, text]"


def read_questions(path: Path, options: ReadOptions, with_gold: bool) -> Iterator[Example]:
    """Yield examples whose gold is a list of answers, empty for an unanswerable question.

    The answers that stand in the passage come first. The others have no start.
    """
    table = TableReader(path, SCHEMA if with_gold else SCHEMA.requiring(_FIELDS[:2]), options)
    for place, record in table:
        question = composed(table.text(place, record.get("question")).strip())
        # It keeps its outer spaces, because answers are found by their offsets in it.
        passage = composed(table.text(place, record.get("passage")))
        name = table.text(place, record.get("id"))
        example = Example(question, passage, notes={"id": name} if name else None)
        if not (question or passage.strip()):
            example.skip = table.without_text(place)
        elif with_gold:
            try:
                stated = _stated_answers(record, passage)
            except ValueError as error:
                raise table.error(place, str(error)) from None
            answers = [_located(answer, passage) for answer in stated or [] if answer[1]]
            example.gold = sorted(answers, key=lambda answer: answer[0] is None)
            if stated is None or (stated and not answers):
                example.skip = "without a gold answer"
            elif not question or not passage.strip():
                example.skip = "with an empty question or passage"
        yield example


def _stated_answers(record: Record, passage: str) -> list[Answer] | None:
    """Return [] for an unanswerable question, and None if the row does not say."""
    impossible = str(record.get("impossible")).strip().lower().removesuffix(".0")
    if impossible in ("true", "1"):
        return []
    stated = answer_cell(record.get("answers"), passage)
    if stated is None:
        return None
    try:
        if not isinstance(stated, list | dict):
            stated = [{"answer_start": record.get("start"), "text": stated}]
        elif isinstance(stated, dict) and stated.get("answer_start", []) is None:
            stated = stated["text"]
        elif isinstance(stated, list) and list(map(type, stated)) == [int, str]:
            stated = [stated]
        answers = list(map(_answer, as_list(stated)))
    except KeyError, TypeError, ValueError, OverflowError:
        raise ValueError(_FORMS) from None
    return answers if answers or impossible not in ("false", "0") else None


def _answer(stated: Any) -> Answer:
    start, text = None, stated
    if isinstance(stated, dict):
        start, text = stated.get("answer_start"), stated["text"]
    elif isinstance(stated, list):
        start, text = stated
    start = None if start in (None, "") else int(float(start))
    return start, "" if text is None else composed(scalar_text(text).strip())


def _located(answer: Answer, passage: str) -> Answer:
    """Find the answer nearest to its stated offset or, with none, where it is first a whole word.

    Offsets drift when a passage is saved again in another form.
    """
    stated, text = answer
    if text not in passage:  # it may differ only in its kind of space, or in the order of marks
        words = map(re.escape, unicodedata.normalize("NFC", text).split())
        alike = re.search(r"\s+".join(words), passage)
        text = alike[0] if alike else text
    starts = [match.start() for match in re.finditer(f"(?={re.escape(text)})", passage)]
    if stated is None or stated < 0:
        whole = re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(text)}(?!\w|[.,]\d)", passage)
        stated = whole.start() if whole else 0
    return min(starts, key=lambda start: abs(start - stated), default=None), text
