"""Which of a split's rows share a premise or passage, and so are not independent."""

import functools
from collections.abc import Iterable
from contextlib import suppress

from metalearn.data.examples import Example
from metalearn.errors import UserError
from metalearn.evaluation.records import Predictions
from metalearn.files import file_digest
from metalearn.paths import is_file
from metalearn.tasks.prepared import TaskData
from metalearn.tasks.tokenising import read_split


def row_clusters(data: TaskData, split: str, predictions: Predictions) -> list[int] | None:
    """Return a number for each prediction, equal for rows that share a premise or passage.

    Returns None if the split's files are gone or have changed.
    """
    try:
        by_row = _clusters_by_row(data.only(split).model_dump_json(), split)
        return [by_row[one["row"]] for one in predictions]
    except LookupError:
        return None


def unchanged_examples(data: TaskData, split: str) -> dict[int, Example]:
    """A split's examples by row. Empty if its files are no longer those that were tokenised."""
    files = data.splits[split].files
    # An earlier release may have read what this one refuses, and a colleague's data may be private.
    with suppress(UserError, PermissionError):
        if all(is_file(file.path) and file_digest(file.path) == file.sha256 for file in files):
            examples = read_split(data.task, data.kind, split, [file.path for file in files])
            return {example.row: example for example in examples.usable}
    return {}


@functools.lru_cache(maxsize=64)  # the JSON holds the files' hashes, so no entry goes stale
def _clusters_by_row(task_json: str, split: str) -> dict[int, int]:
    data = TaskData.model_validate_json(task_json)
    if not (examples := unchanged_examples(data, split)):
        raise LookupError  # not cached, since the files may come back
    first = _numbered(one.first for one in examples.values())
    second = _numbered(one.second for one in examples.values())
    if data.kind.head != "classifier":
        shared = second
    elif data.task.kind == "nli":
        shared = first
    else:
        # Either text of a pair may be the shared one. One that never varies is a prompt, or empty.
        shared = min((side for side in (first, second) if any(side)), key=max, default=first)
    return dict(zip(examples, shared, strict=True))


def _numbered(texts: Iterable[str]) -> list[int]:
    """Number texts from 0. Those that differ only in case or spacing get the same number."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault("".join(text.casefold().split()), len(numbers)) for text in texts]
