"""Where a stage is kept. It is built in NAME.partial, and renamed to NAME when it is whole."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from metalearn.errors import UserError
from metalearn.files import flush, read_versioned, remove, remove_scratch
from metalearn.runs.locks import is_held
from metalearn.paths import exists, matching

FORMAT = 1


@dataclass(frozen=True)
class StageFolder:
    out: Path
    name: str

    @classmethod
    def find(cls, name: str | Path, out: Path = Path("runs")) -> Self:
        """A finished stage, by its folder or by its name in `out`."""
        for path in (Path(name).resolve(), out.absolute() / name):
            if (folder := cls(path.parent, path.name)).done:
                return folder
        raise UserError(f"{name} is not the folder of a finished stage")

    @property
    def path(self) -> Path:
        return self.out / self.name

    @property
    def partial(self) -> Path:
        return self.out / f"{self.name}.partial"

    @property
    def lock(self) -> Path:
        return self.out / ".locks" / self.name

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def done(self) -> bool:
        return exists(self.path / "result.json")

    def result(self) -> dict[str, Any]:
        return read_versioned(self.path / "result.json", FORMAT) | {"dir": str(self.path)}

    def predictions(self, task: str, split: str) -> list[dict[str, Any]]:
        return self._json_lines(f"predictions/{task}.{split}.jsonl")

    def metrics(self) -> list[dict[str, Any]]:
        return self._json_lines("metrics.jsonl")

    def _json_lines(self, name: str) -> list[dict[str, Any]]:
        with (self.path / name).open("rb") as file:
            return list(map(json.loads, file))

    def progress(self) -> str:
        """How far an unfinished stage has come, as far as its files show."""
        try:
            steps = json.loads((self.partial / "provenance.json").read_bytes())["steps"]
            with (self.partial / "metrics.jsonl").open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 2**14))
                return f"step {json.loads(file.readlines()[-1])['step']}/{steps}"
        except OSError, ValueError, IndexError:
            return ""

    def publish(self) -> None:
        remove_scratch(self.partial)
        flush(self.partial)
        if self.done:  # it ran again for its model, which had been deleted
            (self.partial / "model").rename(self.model)
        else:
            remove(self.path)
            self.partial.rename(self.path)
        self.tidy()

    def tidy(self) -> None:
        """Checkpoints go only after publishing, so that a kill at any moment loses no training."""
        for path in [*matching(self.path, "*checkpoints"), self.partial]:
            remove(path)

    def tidy_after_a_kill(self) -> None:
        if exists(self.model) and os.access(self.out, os.W_OK) and not is_held(self.lock):
            self.tidy()


def to_run(out: Path, parents: dict[str, str | None]) -> list[str]:
    """Of stages and their parents, those with no result, and those whose missing model a child waits for."""
    missing = {name for name in parents if not StageFolder(out, name).done}
    needed = {parent for name in missing if (parent := parents[name]) and not exists(StageFolder(out, parent).model)}
    return [name for name in parents if name in missing | needed]


def figure_of(result: dict[str, Any], task: str | None, split: str, name: str | None = None) -> Any:
    """A score in a stage's result, by default the one that models are chosen by. None if the split has none."""
    return result["scores"].get(task, {}).get(split, {}).get(name or result["metric"])
