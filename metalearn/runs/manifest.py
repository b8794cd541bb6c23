"""A launched grid's record of its cells, stages and evaluations. Reading it needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from metalearn.config.cells import cell_name
from metalearn.config.grid_settings import KeepModels, Quoted, QuotedByType
from metalearn.errors import UserError
from metalearn.evaluation.records import Evaluation, Exposure
from metalearn.files import read_versioned
from metalearn.paths import exists, matching
from metalearn.records import Record, StoredRecord
from metalearn.runs.folders import UNTRAINED
from metalearn.runs.inputs import Input
from metalearn.runs.job_tree import EvaluationBatch, JobTree
lazy from metalearn.runs.migration import migrate
lazy from metalearn.runs.retention import promised_models

ENDINGS = (
    "zero-shot",
    "non-episodic fine-tune",
    "episodic fine-tune",
    "target in training",
    "distilled",
)
_CELLS_NAMED = 5


class CellFacts(Record):
    """The few things that tell a grid's cells apart."""

    model: str
    method: str = "none"
    """The method of the last stage that trains on auxiliary tasks."""
    shot: int | None = None
    languages: str = "none"
    """The languages of the auxiliary tasks."""
    tasks: list[str] = []
    task_source: str | None = None
    finetune: str = "none"
    """The method of the stage that adapts to the target."""
    examples_per_class: int | None = None
    seed: int = 0
    target: str | None = None
    kind: str | None = None
    language: str | None = None
    zero_shot: bool = False
    only_unlabelled: bool = False
    """Whether it has seen the target's text, and none of its labels."""

    @property
    def saw_labels(self) -> bool:
        return not (self.zero_shot or self.only_unlabelled)

    def with_exposure(self, to_target: Exposure) -> Self:
        only_unlabelled = to_target.unlabelled and to_target.labelled_rows == 0
        return self.model_copy(
            update={"zero_shot": to_target.is_nothing, "only_unlabelled": only_unlabelled}
        )


class CellRecord(Record):
    """One cell of a launched grid."""

    labels: dict[str, str]
    models: list[str]
    """The last model of each seed's experiment."""
    evaluations: list[str]
    """The names of the evaluations that each of those models is to have."""
    facts: CellFacts
    evaluates: bool = False
    """Whether it has an `evaluate` section."""
    baseline: str | None = None
    published: float | None = None
    citation: str | None = None
    unlike: list[str] = []
    """The settings that differ from those of the published figure."""
    inputs: list[str] = []
    """The keys of the grid's inputs that its results are made from."""
    left_out: str = ""
    """Why the launch could not run it: a model or a file that could not be had."""

    @property
    def name(self) -> str:
        return cell_name(self.labels)

    @property
    def stages(self) -> list[str]:
        return [name for name in self.models if not name.startswith(UNTRAINED)]

    @property
    def method(self) -> str:
        if self.facts.method == "none":
            return "no transfer"
        return " + ".join(filter(None, [self.facts.method, self.facts.task_source]))

    @property
    def ending(self) -> str:
        """How its experiments end, which is its column in the paper's tables."""
        zero_shot, non_episodic, episodic, joined, distilled = ENDINGS
        if self.facts.zero_shot:  # a second stage may train on other tasks too
            return zero_shot
        last_method = self.facts.method if self.facts.finetune == "none" else self.facts.finetune
        if last_method == "distill":
            return distilled
        if self.facts.finetune == "none":
            return joined if self.facts.target else zero_shot
        return non_episodic if self.facts.finetune == "supervised" else episodic


def left_out_text(reasons: Mapping[str, str]) -> str:
    """Sentences on the cells that were left out, given the reason for each."""
    by_reason: dict[str, list[str]] = {}
    for cell, reason in reasons.items():
        by_reason.setdefault(reason.rstrip("."), []).append(cell)
    sentences = []
    for reason, cells in by_reason.items():
        more = f" and {len(cells) - _CELLS_NAMED} more" if len(cells) > _CELLS_NAMED else ""
        sentences.append(f"Left out: {'; '.join(cells[:_CELLS_NAMED])}{more}, because {reason}.")
    return " ".join([*sentences, "Put that right, and launch again."]) if sentences else ""


class JobSize(Record):
    """How much work a job is. Its seconds are a guess, which measured steps are used to scale."""

    model: str
    """The folder of the pretrained model that its experiment starts from."""
    method: str
    ranks: int
    on_gpu: bool
    steps: int
    step_tokens: int
    pass_seconds: float
    """The part of a step that does not depend on its tokens."""
    token_seconds: float
    scoring_seconds: float
    is_unread: bool = False
    """Whether `steps` depends on data that had not been read."""

    def step_seconds(self, tokens: float) -> float:
        return self.pass_seconds + tokens * self.token_seconds


class Manifest(StoredRecord):
    """What grids/NAME/grid.json holds."""

    FORMAT = 2

    out: Path = Field(exclude=True)
    name: str = Field(exclude=True)
    addresses: list[str] = []
    """Where its file was. They tell apart files with the same stem."""
    cells: list[CellRecord]
    parents: dict[str, str | None]
    """Maps each stage to its parent. Parents come before their children."""
    evaluations: dict[str, Evaluation] = {}
    wanted: dict[str, list[str]] = {}
    """By model, the evaluations that it is to have."""
    batches: dict[str, EvaluationBatch] = {}
    """The evaluation jobs that the last launch submitted, or found under way."""
    sizes: dict[str, JobSize] = {}
    """Those of the jobs that its launches have started."""
    at_once: int = 1
    """The most jobs that the last launch runs at a time."""
    starting_models: list[Path] = []
    """The folders that its cells have as `model` or `teacher`."""
    inputs: dict[str, Input] = {}
    keep_models: KeepModels = "all"
    wandb: dict[str, Any]
    quoted: list[Quoted] = []
    quoted_by_type: list[QuotedByType] = []
    note: str = ""

    @property
    def folder(self) -> Path:
        return self.out / "grids" / self.name

    @property
    def jobs(self) -> JobTree:
        return JobTree(self.out, self.parents, self.wanted, self.batches, promised_models(self))

    @property
    def left_out(self) -> dict[str, str]:
        """The cells that the last launch could not run, each with the reason."""
        return {cell.name: cell.left_out for cell in self.cells if cell.left_out}

    def with_ancestors(self, stage: str) -> list[str]:
        parent = self.parents[stage]
        return [stage, *self.with_ancestors(parent)] if parent else [stage]

    def save(self) -> None:
        self.write(self.folder / "grid.json")

    @classmethod
    def is_launched(cls, out: Path, name: str) -> bool:
        return exists(out / "grids" / name / "grid.json")

    @classmethod
    def load(cls, out: Path, name: str) -> Self:
        if not cls.is_launched(out, name):
            raise UserError(
                f"{name} has not been launched in {out}. "
                "Give the same `out` or --cluster as at launch"
            )
        path = out / "grids" / name / "grid.json"
        if (record := read_versioned(path, cls.FORMAT))["format"] == 1:
            migrate(out)
            record = read_versioned(path, cls.FORMAT)
        return cls.model_validate(record | {"out": out, "name": name})

    @classmethod
    def every(cls, out: Path) -> list[Self]:
        """The grids launched in `out`, the latest last."""
        paths = sorted(
            matching(out / "grids", "*/grid.json"), key=lambda path: path.stat().st_mtime_ns
        )
        return [cls.load(out, path.parent.name) for path in paths]
