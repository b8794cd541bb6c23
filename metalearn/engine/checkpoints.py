"""Checkpoints that are written atomically, hold no pickle, and load under any rank layout."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from metalearn.engine.base import Engine
from metalearn.engine.optimizer import State
from metalearn.engine.sharded import Parts, ShardedWeights
from metalearn.files import flush, read_versioned, remove, write_json
from metalearn.model.network import Weights
from metalearn.model.tensor_files import read_part, writing_tensors
from metalearn.paths import matching

log = logging.getLogger(__name__)

FORMAT = 2
_KEPT = 2


@dataclass
class Progress:
    """How far a stage has come."""

    step: int = 0
    seconds: float = 0.0
    metrics_bytes: int = 0
    """The length of metrics.jsonl at this step."""
    best_step: int | None = None
    best_score: float | None = None
    loss_scaler: list[float] | None = None


class Checkpoints:
    """Saves and restores one stage's checkpoints, and keeps the newest two."""

    def __init__(self, folder: Path, engine: Engine) -> None:
        self._folder, self._engine, self._world = folder, engine, engine.mesh.world

    def save(self, progress: Progress, shared: State, own: State, best: Weights | None) -> None:
        """Write a checkpoint. `shared` is the same in all task groups; `own` is this group's.

        Each rank writes its own shard, and nothing is gathered.
        """
        mesh, scratch = self._engine.mesh, self._folder / "saving"
        if self._world.leads:
            remove(scratch)
            scratch.mkdir(parents=True)
        self._world.barrier()
        for name, value in ((shared if mesh.group == 0 else {}) | own).items():
            if isinstance(value, list):
                _write(self._engine.parts(value), scratch, name, mesh.shard, mesh.shards)
            elif mesh.shard == 0:
                _write({name: (0, value)}, scratch, name, 0, 1)
        if isinstance(best, ShardedWeights):
            _write(self._trained(best.parts()), scratch, "best", self._world.rank, self._world.size)
        elif best is not None and self._world.leads:
            whole = {name: (0, weight) for name, weight in best.items()}
            _write(self._trained(whole), scratch, "best", 0, 1)
        self._world.barrier()
        if self._world.leads:
            files = sorted(path.name for path in scratch.iterdir())
            record = {"format": FORMAT, "files": files, "progress": vars(progress)}
            write_json(scratch / "state.json", record)
            flush(scratch)
            scratch.rename(self._folder / f"step-{progress.step:09}")
            for old in self._newest_first()[_KEPT:]:
                remove(old)
        self._world.barrier()

    def restore(self, state: State) -> tuple[Progress, Weights | None]:
        """Load the newest sound checkpoint into `state`.

        Returns its progress and its best weights.
        """
        folder = self._world.on_leader(self._newest_sound)
        if folder is None:
            return Progress(), None
        for name, value in state.items():
            if isinstance(value, list):
                self._engine.fill(value, _Reader(folder, name))
            else:
                value.copy_(load_file(folder / f"{name}.safetensors")[name])
        self._engine.refresh()
        progress = Progress(**read_versioned(folder / "state.json", FORMAT)["progress"])
        if progress.best_step is None:
            return progress, None
        return progress, self._engine.read_model(_Reader(folder, "best"))

    def _trained(self, parts: Parts) -> Parts:
        return {name: part for name, part in parts.items() if self._engine.is_trained(name)}

    def _newest_first(self) -> list[Path]:
        return matching(self._folder, "step-*")[::-1]

    def _newest_sound(self) -> Path | None:
        for folder in self._newest_first():
            if not (damage := checkpoint_damage(folder)):
                return folder
            log.warning("Checkpoint %s is damaged (%s); going back to before it", folder, damage)
            remove(folder)
        return None


def checkpoint_damage(folder: Path) -> str | None:
    """What is missing or cut short in a checkpoint. An error of the disk is raised instead."""
    try:
        for name in read_versioned(folder / "state.json", FORMAT)["files"]:
            # Opened by Python first, because safetensors calls any failure to open a missing file.
            with (folder / name).open("rb"), safe_open(folder / name, "pt"):
                pass
    except (FileNotFoundError, ValueError, SafetensorError) as error:
        return str(error)
    return None


def _write(parts: Parts, folder: Path, name: str, shard: int, shards: int) -> None:
    """A file holds flattened parts of tensors. Its metadata has where each begins, if not at 0."""
    path = folder / f"{name}{f'.{shard + 1}-of-{shards}' if shards > 1 else ''}.safetensors"
    starts = {key: str(start) for key, (start, _) in parts.items() if start}
    with writing_tensors(path):
        save_file({key: part for key, (_, part) in parts.items()}, path, starts or None)
        flush(path)


class _Reader:
    """Reads any part of a saved tensor, however many files it was cut into."""

    def __init__(self, folder: Path, name: str) -> None:
        self._places: dict[str, list[tuple[int, int, Path]]] = {}
        for file in read_versioned(folder / "state.json", FORMAT)["files"]:
            if file.partition(".")[0] == name:
                with safe_open(folder / file, "pt") as opened:
                    starts = opened.metadata() or {}
                    for key in opened.keys():  # noqa: SIM118
                        start = int(starts.get(key, 0))
                        end = start + math.prod(opened.get_slice(key).get_shape())
                        self._places.setdefault(key, []).append((start, end, folder / file))

    def __call__(self, key: str, part: slice) -> Tensor:
        places = sorted(self._places[key])
        low, high, _ = part.indices(places[-1][1])
        pieces = [
            read_part(path, key, slice(max(low - start, 0), high - start))
            for start, end, path in places
            if start < high and low < end
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat([torch.zeros(0), *pieces])
