"""The disk that a grid needs, and the models that it gives back."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from metalearn.config.grid import KeepModels
from metalearn.config.settings import StageSettings
from metalearn.runs.folders import StageFolder, figure_of
from metalearn.runs.manifest import Manifest
from metalearn.files import remove
from metalearn.model.pretrained import weight_bytes
from metalearn.paths import exists
lazy from metalearn.runs.plan import Planned

_XLM_R_BASE = 1_112_000_000
_CHECKPOINTS = 3  # two are kept while a third is written


@dataclass(frozen=True)
class DiskEstimate:
    models: int
    checkpoints: int
    free: int

    def __str__(self) -> str:
        return (
            f"about {self.models / 1e9:.1f} GB of models, and up to {self.checkpoints / 1e9:.1f} GB of checkpoints "
            f"while it runs; {self.free / 1e9:.0f} GB is free"
        )


def estimate_disk(stages: Sequence[Planned], keep: KeepModels, at_once: int, out: Path) -> DiskEstimate:
    """A model that is not downloaded is taken to be XLM-R base."""
    sizes = {p.name: weight_bytes(p.stage.pretrained) if p.stage else _XLM_R_BASE for p in stages}
    parents = {planned.parent for planned in stages}
    waiting = sum(size for name, size in sizes.items() if name in parents)
    final = sum(sizes.values()) - waiting
    checkpoints = sorted(sizes[p.name] * _copies_in_checkpoint(p.recipe.method_settings()) for p in stages)
    # Whatever is kept in the end, parents may all be on disk before their children run.
    models = {"all": waiting + final, "final": max(waiting, final)}.get(keep, waiting + max(sizes.values(), default=0))
    existing = next(folder for folder in (out, *out.parents) if exists(folder))
    return DiskEstimate(models, _CHECKPOINTS * sum(checkpoints[-at_once:]), shutil.disk_usage(existing).free)


def _copies_in_checkpoint(settings: StageSettings) -> int:
    """The weights and the best weights, their average if there is one, and the optimiser's state."""
    return 2 + bool(settings.ema_decay) + settings.optimiser_copies


def prune_models(manifest: Manifest, made_by_grid: set[str]) -> None:
    """Delete the models that this grid made, does not keep, and no grid's unfinished stage starts from."""
    folders = {name: StageFolder(manifest.out, name) for name in manifest.parents}
    with_model = [name for name, folder in folders.items() if exists(folder.model)]
    kept = {
        parent
        for grid in Manifest.every(manifest.out)
        for name, parent in grid.parents.items()
        if not StageFolder(manifest.out, name).done
    }
    if manifest.keep_models == "final":
        kept |= folders.keys() - set(manifest.parents.values())
    elif manifest.keep_models == "best":
        best: dict[str, tuple[float, str]] = {}
        for name in with_model:
            result = folders[name].result()
            if (score := figure_of(result, result["target"], "dev")) is None:
                kept.add(name)  # with no dev score to go by, a model cannot be ruled out
            elif result["target"] not in best or score > best[result["target"]][0]:
                best[result["target"]] = score, name
        kept |= {one for _, name in best.values() for one in (name, manifest.parents[name])}
    for name in with_model:
        if name not in kept and name in made_by_grid:
            remove(folders[name].model)
