"""Estimating the disk space that a grid needs, and deleting the models that it does not keep."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from metalearn.config.grid import KeepModels
from metalearn.config.settings import StageSettings
from metalearn.files import remove
from metalearn.model.pretrained import weight_bytes
from metalearn.paths import exists
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import Manifest
from metalearn.runs.results import model_results
lazy from metalearn.runs.plan import PlannedModel

_XLM_R_BASE = 1_112_000_000
_CHECKPOINTS = 3  # two are kept while a third is written


@dataclass(frozen=True)
class DiskEstimate:
    """The disk space that a grid needs and the space that is free, in bytes."""

    models: int
    checkpoints: int
    free: int

    def __str__(self) -> str:
        return (
            f"about {self.models / 1e9:.1f} GB of models, "
            f"and up to {self.checkpoints / 1e9:.1f} GB of checkpoints while it runs; "
            f"{self.free / 1e9:.0f} GB is free"
        )


def model_bytes(model: PlannedModel) -> int:
    """Return the size of the weights, assuming XLM-R base if the model is not downloaded."""
    return weight_bytes(model.folder) if model.folder else _XLM_R_BASE


def estimate_disk(
    stages: Sequence[PlannedModel],
    keep: KeepModels,
    at_once: int,
    out: Path,
    adapted_models: int = 0,
) -> DiskEstimate:
    """`adapted_models` is the size of the models that evaluations will save."""
    sizes = {stage.name: model_bytes(stage) for stage in stages}
    parents = {stage.parent for stage in stages}
    # Whatever is kept in the end, a model stays until its children and evaluations have run.
    waiting = sum(
        sizes[stage.name]
        for stage in stages
        if stage.name in parents or stage.evaluations.keys() - stage.with_stage
    )
    final = sum(size for name, size in sizes.items() if name not in parents)
    by_rule = {"all": sum(sizes.values()), "final": max(waiting, final)}
    models = by_rule.get(keep, min(waiting + max(sizes.values(), default=0), sum(sizes.values())))
    if keep == "best" and not any(one.recipe and one.recipe.target for one in stages):
        models = by_rule["all"]  # with no target, none can be ruled out
    checkpoints = sorted(
        sizes[one.name] * _copies_in_checkpoint(one.recipe.method_settings())
        for one in stages
        if one.recipe
    )
    existing = next(folder for folder in (out, *out.parents) if exists(folder))
    return DiskEstimate(
        models=models + adapted_models,
        checkpoints=_CHECKPOINTS * sum(checkpoints[-at_once:]),
        free=shutil.disk_usage(existing).free,
    )


def _copies_in_checkpoint(settings: StageSettings) -> int:
    """The weights, the best weights, their average if there is one, and the optimiser's state."""
    return 2 + bool(settings.ema_decay) + settings.optimiser_copies


def prune_models(manifest: Manifest, made_by_grid: set[str]) -> None:
    """Delete the models that this grid made and does not keep, unless a grid still needs them."""
    folders = {name: StageFolder(manifest.out, name) for name in manifest.parents}
    with_model = [name for name, folder in folders.items() if exists(folder.model)]
    kept: set[str | None] = set()
    for grid in Manifest.every(manifest.out):
        kept |= grid.jobs.models_needed()
        kept |= {
            name for name in with_model if folders[name].model.resolve() in grid.starting_models
        }
    if manifest.keep_models == "final":
        kept |= folders.keys() - set(manifest.parents.values())
    elif manifest.keep_models == "best":
        kept |= _best_on_dev(manifest, with_model)
    for name in with_model:
        if name not in kept and name in made_by_grid:
            remove(folders[name].model)


def _best_on_dev(manifest: Manifest, stages: list[str]) -> set[str | None]:
    """Return each target's best stage on dev, its parent, and any stage with no dev score."""
    targets: dict[str, set[str | None]] = {}
    for cell in manifest.cells:
        for last in cell.stages:
            name: str | None = last
            while name:
                targets.setdefault(name, set()).add(cell.facts.target)
                name = manifest.parents[name]
    kept: set[str | None] = set()
    best: dict[str | None, tuple[float, str]] = {}
    for name in stages:
        at_0_shots = [
            one for one in manifest.wanted.get(name, []) if not manifest.evaluations[one].shots
        ]
        results = model_results(manifest.out, name, at_0_shots)
        for target in targets.get(name, {None}):
            evaluation = results and results.on_task(target)
            if (score := evaluation.figure("dev") if evaluation else None) is None:
                kept.add(name)  # with no dev score to go by, a model cannot be ruled out
            elif target not in best or score > best[target][0]:
                best[target] = score, name
    return kept | {one for _, name in best.values() for one in (name, manifest.parents[name])}
