"""What an evaluation is, and the folder that holds its result. Nothing here needs torch."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from metalearn.paths import exists
from metalearn.records import Record, StoredRecord

OWN_HEAD = "none"
"""The `adapt` of an evaluation at 0 shots."""
NOTHING, ALL_LABELS = "nothing", "all labels"
Scores = dict[str, dict[str, Any]]
"""By split: `n`, and the kind's metrics in percent."""
Predictions = list[dict[str, Any]]


class Evaluation(Record):
    """One measurement that can be made of any model: a task, a support draw, a way to adapt."""

    task: str
    shots: int
    draw: int
    adapt: str


class Exposure(Record):
    """What a model has seen of a task, itself or through its teachers."""

    labelled_rows: int | None = 0
    """None stands for all of them."""
    unlabelled: bool = False

    @property
    def is_nothing(self) -> bool:
        return self.labelled_rows == 0 and not self.unlabelled

    def text(self, more_rows: int = 0) -> str:
        """`more_rows` are those that an evaluation gave it."""
        if self.labelled_rows is None:
            return ALL_LABELS
        rows = self.labelled_rows + more_rows
        parts = [f"{rows:,} row{'s' if rows > 1 else ''}"] if rows else []
        if self.unlabelled:
            parts.append("unlabelled text")
        return " and ".join(parts) or NOTHING


class EvaluationResult(Evaluation, StoredRecord):
    """What an evaluation's result.json holds."""

    FORMAT = 1

    name: str
    model: str
    """The digest of the model's content."""
    kind: str
    language: str | None
    labels: tuple[str, ...]
    """Empty where the task has its kind's own labels, or none."""
    metric: str
    settings: dict[str, Any]
    """Those of the way to adapt."""
    support: list[int]
    """The training rows that the model was given, numbered from 1."""
    scores: Scores
    zero_shot: bool
    exposure: Exposure | None = None
    """What it saw of the task besides `support`. None in a result that did not record it."""
    test_rows_in_training: int
    skipped: dict[str, dict[str, int]]
    """By split and reason, the rows that were not scored."""

    @property
    def saw(self) -> str:
        """All that this figure saw of its task, in words."""
        if self.exposure:
            return self.exposure.text(len(self.support))
        return NOTHING if self.zero_shot else "labelled rows"

    def figure(self, split: str, name: str | None = None) -> Any:
        """A score, by default the one that models are chosen by. None if there is no such split."""
        return self.scores.get(split, {}).get(name or self.metric)


@dataclass(frozen=True)
class EvaluationFolder:
    """One evaluation's folder. It is filed under the model's digest, and never edited."""

    out: Path
    model: str
    name: str

    @property
    def path(self) -> Path:
        return model_evaluations(self.out, self.model) / self.name

    @property
    def done(self) -> bool:
        return exists(self.path / "result.json")

    def result(self) -> EvaluationResult:
        return EvaluationResult.read(self.path / "result.json")

    def predictions(self, split: str) -> Predictions:
        with (self.path / f"{split}.jsonl").open("rb") as file:
            return json.loads(b"[%b]" % b",".join(file))  # twice as fast as line by line

    def clusters(self, split: str) -> list[int] | None:
        """A number for each prediction, equal for rows that share a premise or passage."""
        path = self.path / "clusters.json"
        return json.loads(path.read_bytes())[split] if exists(path) else None


def model_evaluations(out: Path, model_digest: str) -> Path:
    """The folder of all the evaluations of one model."""
    return out / "evaluations" / model_digest[:16]


def json_lines(records: Predictions) -> str:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    return "".join(f"{encode(record)}\n" for record in records)
