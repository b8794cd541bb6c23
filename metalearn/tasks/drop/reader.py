"""Questions from DROP's official JSON, or from rows with a question, a passage and an answer."""

import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from metalearn.config.settings import ReadOptions
from metalearn.data.examples import Example
from metalearn.data.nested import answer_cell, as_list
from metalearn.data.schema import Schema
from metalearn.data.tables import Record, TableReader
from metalearn.data.text import composed
from metalearn.errors import UserError
from metalearn.tasks.numbers import asked_unit, find_numbers, plain
from metalearn.tasks.qa.reader import PASSAGE_NAMES, QUESTION_NAMES

ANSWER_TYPES = ("number", "span", "spans", "date")
PLAIN_NUMBER = re.compile(r"-?([0-9]{1,24}\.?|[0-9]{0,24}\.[0-9]{1,24})")
_EXPONENT = re.compile(r"-?\d(\.\d{1,16})?[eE][+-]?[01]?\d")
_FLATTENED = (
    "answers_spans cannot tell alternative answers from one answer of several spans, so both "
    "readings count as right. For official scores, use DROP's own JSON"
)


class Answer(TypedDict):
    """One accepted answer to a question. Its `type` is one of ANSWER_TYPES."""

    type: str
    texts: list[str]
    """Several only for `spans`. A date is day, month and year in one text."""
    unit: NotRequired[int]
    """What a number counts, if the question asks for thousands or millions."""


def _questions(document: Any, path: Path) -> list[tuple[str, Any]] | None:
    if not isinstance(document, dict) or not any(
        isinstance(p, dict) and "qa_pairs" in p for p in document.values()
    ):
        return None
    questions = []
    for place, (name, passage) in enumerate(document.items(), start=1):
        try:
            shared = {
                "passage": passage.get("passage"),
                "passage_id": name,
                "passage number": place,
            }
            for number, question in enumerate(passage["qa_pairs"], start=1):
                questions.append(
                    (f"passage {name}, question {number}", {"question": None, **question, **shared})
                )
        except AttributeError, KeyError, TypeError:
            raise UserError(
                f"{path}, passage {name}: expected a `passage` and a list of `qa_pairs`"
            ) from None
    return questions


_FIELDS = ["question", "passage", "answer"]
_SCHEMA = Schema(
    names={
        "question": QUESTION_NAMES,
        "passage": ["passage", *PASSAGE_NAMES],
        "answer": ["answer"],
        "answers": ["answers"],
        "flattened": ["answers_spans"],
        "others": ["validated_answers"],
        "id": ["query_id", "id"],
        "passage_id": ["passage_id", "section_id"],
        "place": ["passage number"],
    },
    order=_FIELDS,
    required=_FIELDS,
    alternatives=["answers", "flattened"],
    nesting=["qa_pairs", "qas"],
    unpack=_questions,
)


def read_questions(
    path: Path, options: ReadOptions, language: str | None, with_gold: bool
) -> Iterator[Example]:
    """Yield examples whose gold is a list of accepted answers. One with none is marked to skip."""
    table = TableReader(path, _SCHEMA if with_gold else _SCHEMA.requiring(_FIELDS[:2]), options)
    places: dict[str, int] = {}
    for place, record in table:
        question = composed(table.text(place, record.get("question")).strip())
        passage = composed(table.text(place, record.get("passage")))
        notes = {
            key: table.text(place, record[key])
            for key in ("id", "passage_id")
            if record.get(key) is not None
        }
        example = Example(question, passage, notes=notes)
        if options.passages and not options.takes(
            record.get("place") or places.setdefault(passage, len(places) + 1)
        ):
            example.skip = f"outside passages {options.passages}"
        elif record.get("question") == record.get("passage") == "":
            example.skip = table.without_text(place)
        elif not with_gold and not passage.strip():  # a model would answer with a made-up sum
            table.warn_once(place, "a question with no passage. Such questions are skipped")
            example.skip = "with no passage"
        elif with_gold:
            try:
                answers = _answers(record, passage, language)
            except ValueError as error:
                raise table.error(place, str(error)) from None
            except AttributeError, TypeError:
                raise table.error(
                    place, "an answer must have a number, a list of spans or a date"
                ) from None
            if "answer" not in record and "flattened" in record:
                table.warn_once(place, _FLATTENED)
            example.gold = [answer for answer in answers if answer and answer["texts"][0].strip()]
            if (unit := asked_unit(question, language)) > 1:
                example.gold = [answer | {"unit": unit} for answer in example.gold]
            example.skip = None if example.gold else "without a gold answer"
        yield example


def _answers(record: Record, passage: str, language: str | None) -> list[Answer | None]:
    """A row's accepted answers, its main one first."""

    def value(field: str) -> Any:
        return answer_cell(record.get(field), passage)

    if "answer" in record:
        main = value("answer")
        if isinstance(main, str):
            main = _as_plain_number(main.strip(), passage, language) or main
        is_several = isinstance(main, list) and all(isinstance(one, dict) for one in main)
        answers = list(map(as_answer, main if is_several else [main]))
    elif "flattened" in record:
        answers = _unflattened(value("flattened") or [])
    else:
        answers = list(map(as_answer, _each(value("answers"))))
    return answers + list(map(as_answer, _each(value("others") or [])))


def _as_plain_number(cell: str, passage: str, language: str | None) -> str | None:
    """Return a cell like `1,234` or `1.2E+05` as DROP writes numbers. None for any other."""
    if _EXPONENT.fullmatch(cell) and cell not in passage:
        return plain(Decimal(cell))
    match find_numbers(cell, language, False):
        case [one] if (one.start, one.end, one.scaled) == (0, len(cell), False):
            return None if PLAIN_NUMBER.fullmatch(cell) else plain(one.value)
    return None


def _each(answers: Any) -> list[Any]:
    try:
        return as_list(answers)
    except ValueError:
        raise ValueError("the answers' parallel lists differ in length") from None


def _unflattened(stated: Any) -> list[Answer | None]:
    """Read the hub's `answers_spans`: each text as an answer, and then all the spans as one."""
    answers: list[Answer | None] = []
    for one in _each(stated):
        text, kind = one.get("spans"), one.get("types")
        if kind in ("number", "span", "date"):
            answers.append({"type": kind, "texts": [_text(text).strip()]})
        else:
            answers.append(as_answer(text))
    spans = dict.fromkeys(one["texts"][0] for one in answers if one and one["type"] == "span")
    if len(spans) > 1:
        answers.append({"type": "spans", "texts": list(spans)})
    return answers


def as_answer(stated: Any) -> Answer | None:
    """From a number, a text, a list of spans, or DROP's own form. None if it is missing."""
    if stated is None:
        return None
    if isinstance(stated, list) and len(stated) == 1 and not isinstance(stated[0], list):
        stated = stated[0]
    if not isinstance(stated, dict):
        is_number = PLAIN_NUMBER.fullmatch(str(stated).strip())
        stated = {"number": stated} if is_number else {"spans": stated}
    # As in the official scorer, a number comes before spans, and spans before a date.
    if stated.get("number") not in (None, ""):
        return {"type": "number", "texts": [_text(stated["number"]).strip()]}
    if spans := stated.get("spans"):
        texts = list(map(_text, spans if isinstance(spans, list) else [spans]))
        return {"type": "spans" if len(texts) > 1 else "span", "texts": texts}
    if not stated.keys() & {"number", "spans", "date"} and stated:
        raise TypeError
    parts = (_text((stated.get("date") or {}).get(part) or "") for part in ("day", "month", "year"))
    return {"type": "date", "texts": [" ".join(filter(None, parts))]}


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise TypeError
    return composed(str(value).encode(errors="replace").decode())
