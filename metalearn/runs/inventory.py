"""What a folder of runs holds, its size, and which grids need each part."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from metalearn.errors import UserError
from metalearn.evaluation.records import model_evaluations
from metalearn.files import remove
from metalearn.paths import descendants, exists, is_dir, matching
from metalearn.runs.bases import bases_in_use
from metalearn.runs.folders import StageFolder, model_digest
from metalearn.runs.manifest import Manifest

_KEPT = ("grids", "jobs", "slurm", "code", "wandb", "analysis", "reports")


@dataclass(frozen=True)
class Item:
    """A stage, some evaluations of one model, or one of the other folders of `out`."""

    name: str
    kind: str
    """stage, unfinished stage, evaluations, debug runs or records."""
    paths: list[Path]
    grids: list[str] = field(default_factory=list)
    """The grids that need it."""
    is_base: bool = False
    """Whether its model is the base of a LoRA adapter that stays."""

    @property
    def is_needed(self) -> bool:
        return bool(self.grids) or self.is_base or self.kind == "records"

    def size(self) -> int:
        """In bytes."""
        files = (file for path in self.paths for file in descendants(path))
        return sum(file.lstat().st_size for file in files)


def inventory(out: Path) -> list[Item]:
    """List what metalearn wrote in `out`. Other files are left out, so they are never removed."""
    if not is_dir(out):
        raise UserError(f"{out}: no such folder. Give the same `out` or --cluster as at launch")
    stage_users, evaluation_users = _users(out)
    items, owners = [], {}
    for path in matching(out, "[!.]*"):
        name = path.name.removesuffix(".partial")
        is_partial = name != path.name
        is_stage = exists(path / "provenance.json") or (
            is_partial and exists(StageFolder(out, name).lock)
        )
        if not is_stage:
            continue
        if not is_partial and (digest := model_digest(out, name)):
            owners[model_evaluations(out, digest)] = name
        kind = "unfinished stage" if is_partial else "stage"
        items.append(Item(name, kind, [path], sorted(stage_users[name])))
    for folder in matching(out / "evaluations"):
        by_users = defaultdict[tuple[str, ...], list[Path]](list)
        for path in matching(folder, "[!.]*"):
            by_users[tuple(sorted(evaluation_users[path]))].append(path)
        for grids, paths in by_users.items():
            name = f"{len(paths):,} of {owners.get(folder, f'model-{folder.name}')}"
            items.append(Item(name, "evaluations", paths, list(grids)))
    items = _with_bases_needed(out, items)
    if exists(out / "debug"):
        items.append(Item("debug", "debug runs", [out / "debug"]))
    return items + [Item(name, "records", [out / name]) for name in _KEPT if exists(out / name)]


def remove_item(out: Path, item: Item) -> None:
    """Delete an item. Deleting a stage also deletes its attempts and its W&B record."""
    for path in item.paths:
        remove(path)
    if item.kind.endswith("stage") and not StageFolder(out, item.name).done:
        remove(out / "jobs" / item.name)
        remove(out / "wandb" / item.name)
    for folder in matching(out / "evaluations"):
        if not matching(folder):
            remove(folder)


def _with_bases_needed(out: Path, items: list[Item]) -> list[Item]:
    going = [path for item in items if not item.is_needed for path in item.paths]
    bases = {base.parent for base in bases_in_use(out, going)}
    return [replace(item, is_base=item.paths[0].resolve() in bases) for item in items]


def _users(out: Path) -> tuple[dict[str, set[str]], dict[Path, set[str]]]:
    """The grids that need each stage, and each evaluation's folder."""
    stages, evaluations = defaultdict[str, set[str]](set), defaultdict[Path, set[str]](set)
    for grid in Manifest.every(out):
        starts = [
            path.parent.name for path in grid.starting_models if path.parent.parent == out.resolve()
        ]
        for name in (*grid.parents, *starts):
            stages[name].add(grid.name)
        for model, names in grid.wanted.items():
            if digest := model_digest(out, model):
                for name in names:
                    evaluations[model_evaluations(out, digest) / name].add(grid.name)
    return stages, evaluations
