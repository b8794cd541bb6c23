"""A launched grid's record of its cells and stages. Status and tables need nothing else, and no torch."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from metalearn.config.grid import KeepModels, cell_name
from metalearn.errors import UserError
from metalearn.files import read_versioned, write_json
from metalearn.paths import exists, matching

FORMAT = 1
ENDINGS = ("zero-shot", "non-episodic fine-tune", "episodic fine-tune", "target in training")


@dataclass(frozen=True)
class CellRecord:
    labels: dict[str, str]
    stages: list[str]
    """The last stage of each seed's experiment."""
    facts: dict[str, Any]
    published: float | None
    citation: str | None
    unlike: list[str]
    """The settings that differ from those of the published figure."""

    @property
    def name(self) -> str:
        return cell_name(self.labels)

    @property
    def method(self) -> str:
        return (
            "no transfer" if self.facts["method"] == "none" else self.facts["method"] + " + DReCa" * self.facts["dreca"]
        )

    @property
    def ending(self) -> str:
        """How its experiments end, which is its column in the paper's tables."""
        zero_shot, non_episodic, episodic, joined = ENDINGS
        if self.facts["zero_shot"]:  # a second stage may train on other tasks too
            return zero_shot
        if self.facts["finetune"] == "none":
            return joined if self.facts["target"] else zero_shot
        return non_episodic if self.facts["finetune"] == "supervised" else episodic


@dataclass(frozen=True)
class Manifest:
    out: Path
    name: str
    cells: list[CellRecord]
    parents: dict[str, str | None]
    """Every stage, parents first, with its parent."""
    quoted: list[dict[str, Any]]
    keep_models: KeepModels
    wandb: dict[str, Any]
    quoted_by_type: list[dict[str, Any]] = field(default_factory=list)
    note: str = ""

    @property
    def folder(self) -> Path:
        return self.out / "grids" / self.name

    def save(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key not in ("out", "name")}
        write_json(self.folder / "grid.json", {"format": FORMAT, **record})

    @classmethod
    def load(cls, out: Path, name: str) -> Self:
        path = out / "grids" / name / "grid.json"
        if not exists(path):
            raise UserError(f"{name} has not been launched in {out}. Give the same `out` or --cluster as at launch")
        record = read_versioned(path, FORMAT)
        del record["format"]
        record["cells"] = [CellRecord(**cell) for cell in record["cells"]]
        return cls(out, name, **record)

    @classmethod
    def every(cls, out: Path) -> list[Self]:
        """The grids launched in `out`, the latest last."""
        paths = sorted(matching(out, "grids/*/grid.json"), key=lambda path: path.stat().st_mtime_ns)
        return [cls.load(out, path.parent.name) for path in paths]
