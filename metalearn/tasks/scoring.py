"""Scoring a file of predictions against a file of gold answers."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from metalearn.data.text import Lines
from metalearn.errors import UserError
from metalearn.tasks import task_for_file
from metalearn.tasks.base import TaskKind

log = logging.getLogger(__name__)

Key = tuple[str, str]


def score(
    gold: str | Path, predictions: str | Path | Iterable[dict[str, Any]], **reading: Any
) -> dict[str, Any]:
    """`n` and the metrics in percent. A row with no prediction is wrong, and counts as `missing`.

    `predictions` are records as `predict` gives them, a file of those, or for QA and DROP a JSON
    map from id to answer. `reading` takes a task's kind, language, columns, labels and quoting.
    """
    gold, counts = Path(gold), Counter[str]()
    task, kind = task_for_file(gold, reading)
    if isinstance(predictions, str | Path):
        origin, records = str(predictions), _records(Path(predictions))
    else:
        origin, records = "predictions", enumerate(predictions, start=1)
    predicted = _by_key(records, origin, kind)
    unused = set(predicted)

    def pairs() -> Iterator[dict[str, Any]]:
        for row, example in enumerate(kind.read(gold, task, task.language), start=1):
            keys = [("row", str(row)), ("id", (example.notes or {}).get("id", ""))]
            unused.difference_update(keys)
            found = next((predicted[key] for key in keys if key in predicted), None)
            if example.skip:
                counts["skipped"] += 1
            else:
                counts["missing"] += found is None
                yield {"prediction": found, "gold": kind.stated_gold(example)}

    scores = kind.scores(pairs(), task.language)
    if not scores:
        raise UserError(f"{gold} has no row with a gold answer")
    if unused:
        stray = (
            f"{origin} has {len(unused):,} prediction(s) that {gold} has no row for, "
            f"like {' '.join(min(unused))}"
        )
        if any(key == "row" for key, _ in unused):
            raise UserError(stray)
        # ids tell which belong together, so a gold file may be part of a larger set.
        log.warning("%s", stray)
    return {**scores, "missing": counts["missing"], "skipped": counts["skipped"]}


def _records(path: Path) -> Iterator[tuple[int, Any]]:
    for line, value in Lines(path).json_values():
        if isinstance(value, list):
            yield from enumerate(value, start=1)
        elif (
            isinstance(value, dict)
            and "prediction" not in value
            and line <= 1
            and _is_answer_map(value)
        ):
            yield from ((1, {"id": key, "prediction": answer}) for key, answer in value.items())
        else:
            yield line or 1, value


def _is_answer_map(value: dict[str, Any]) -> bool:
    return (
        "label" not in value
        and "row" not in value
        and not any(isinstance(one, dict) for one in value.values())
    )


def _by_key(records: Iterable[tuple[int, Any]], origin: str, kind: TaskKind) -> dict[Key, Any]:
    """Index predictions by `id` if they have one, else by `row`, else by their position."""
    predicted: dict[Key, Any] = {}
    for place, (line, record) in enumerate(records, start=1):
        if not isinstance(record, dict) or "prediction" not in record:
            raise UserError(f"{origin}, line {line}: expected an object with a `prediction`")
        row = str(record.get("row", place)).removesuffix(".0")  # as pandas may have saved it
        key = ("id", str(record["id"])) if "id" in record else ("row", row)
        conflicts = predicted.get(key, record["prediction"]) != record["prediction"]
        if conflicts or (key in predicted and key[0] == "row"):
            raise UserError(f"{origin}, line {line}: a second prediction for {' '.join(key)}")
        try:
            # A bad label is caught here, where its line is known.
            kind.judge(record["prediction"], [], None)
        except UserError as error:
            raise UserError(f"{origin}, line {line}: {error}") from None
        predicted[key] = record["prediction"]
    return predicted
