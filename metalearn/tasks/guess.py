"""Guessing the kind of task that a file holds."""

import itertools
from pathlib import Path

from metalearn.config.settings import Task
from metalearn.data.schema import plain_name
from metalearn.data.tables import possible_column_names
from metalearn.errors import UserError
from metalearn.tasks.classification import Classification, plain
from metalearn.tasks.nli import LABEL_OF, NLI
from metalearn.tasks.qa.reader import SCHEMA as QA_SCHEMA

_ROWS_TO_LOOK_AT = 50
_ONLY_IN_DROP = {"qapairs", "validatedanswers", "answersspans"}


def kind_of_file(path: Path, task: Task) -> str:
    """Guess a file's kind from its keys, columns and labels. The fallback is NLI."""
    headers = [{*map(plain_name, names)} for names in possible_column_names(path, task)]
    if not task.columns.keys() & {*Classification.text_fields, *NLI.text_fields, "label"}:
        for names in headers:
            if kind := _kind_of_questions(names | task.columns.keys()):
                return kind
    has_one_text = any(map(_has_one_text, headers))
    has_pairs = bool(task.columns.keys() & set(NLI.text_fields)) or not (
        has_one_text or task.columns.keys() & set(Classification.text_fields)
    )
    try:
        examples = Classification().read(path, task, task.language, with_gold=False)
        has_pairs = any(one.second for one in itertools.islice(examples, _ROWS_TO_LOOK_AT))
        stated = Classification().label_names([(path, task)], task.language)
        labels = set(map(plain, itertools.islice(stated, _ROWS_TO_LOOK_AT)))
    except UserError:  # the likelier kind's reader then says what is wrong
        return "nli" if has_pairs else "classification"
    # Pairs with integers are most often NLI whose labels have yet to be named.
    numbered = all(label.removeprefix("-").isdecimal() for label in labels)
    if "entailment" in labels or (has_pairs and (numbered or labels & LABEL_OF.keys())):
        return "nli"
    return "classification"


def _has_one_text(names: set[str]) -> bool:
    return Classification.schema.fields_among(names) - {"language"} == {"text", "label"}


def _kind_of_questions(names: set[str]) -> str | None:
    """Return `drop` or `qa` if these are the names in a file of questions."""
    fields = QA_SCHEMA.fields_among(names)
    if names & _ONLY_IN_DROP or {"question", "number", "spans"} <= names:
        return "drop"
    if {"passage", "answer"} <= names and not names & {"answers", "answerstart"}:
        return "drop"
    has_label = "label" in Classification.schema.fields_among(names)
    asks = {"question", "passage"} <= fields or "qas" in names
    answers = "answers" in fields and bool(fields & {"question", "passage"})
    if (asks and (answers or not has_label)) or (answers and not has_label):
        return "qa"
    return None
