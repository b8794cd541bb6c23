"""Estimating the disk space that a launch takes in `out`."""

import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from metalearn.errors import UserError
from metalearn.formats import size_text
from metalearn.paths import descendants, exists
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import Manifest
from metalearn.runs.plan import Plan, PlannedModel
from metalearn.runs.quota import reported_room, tried_room
from metalearn.runs.sizes import (
    checkpoint_bytes,
    evaluations_bytes,
    model_bytes,
    stage_results_bytes,
)

_CHECKPOINTS = 3  # two are kept while a third is written


@dataclass(frozen=True)
class DiskEstimate:
    """The disk space that a launch needs and the space that is free, in bytes."""

    models: int
    """The models that are left at the end."""
    results: int
    """Predictions, logs and records."""
    passing_models: int
    """The most that models take at once before `keep_models` deletes them."""
    checkpoints: int
    """The most that checkpoints add at once, to those that stopped stages have left."""
    free: int
    """On the disk or, if `quota` or `lfs` reports less, in the quota."""
    is_quota: bool
    is_assumed: bool
    """Whether a model is not downloaded, and counts as one of XLM-R's sizes."""

    @property
    def total(self) -> int:
        return self.models + self.results + self.passing_models + self.checkpoints

    def __str__(self) -> str:
        passing = f"{size_text(self.checkpoints)} of checkpoints"
        if self.passing_models:
            passing += f" and {size_text(self.passing_models)} of other models"
        text = (
            f"about {size_text(self.models)} of models and {size_text(self.results)} of results, "
            f"and up to {passing} while it runs; {size_text(self.free)} is "
            f"{'left of the quota' if self.is_quota else 'free'}"
        )
        if self.is_assumed:
            text += ". A model that is not downloaded counts as XLM-R base, or the XLM-R it names"
        return text


def estimate_disk(
    plan: Plan,
    grid: Manifest,
    to_train: Sequence[str],
    to_evaluate: Mapping[str, Collection[str]],
    at_once: int,
) -> DiskEstimate:
    """`to_evaluate` has, for each model, the names of the evaluations that it lacks."""
    stages = [plan.models[name] for name in to_train]
    by_stage = {stage.name: model_bytes(stage) for stage in stages}
    results, adapted = sum(map(stage_results_bytes, stages)), 0
    for name, evaluations in to_evaluate.items():
        model = plan.models[name]
        results += evaluations_bytes(model, evaluations)
        if saving := model.saving.intersection(evaluations):
            adapted += model_bytes(model, min(saving)) * len(saving)
    kept, undecided = _kept(grid, plan, by_stage)
    kept |= set(filter(None, (_base_stage(plan, name) for name in kept))) & by_stage.keys()
    # Whatever is kept in the end, a model stays until its children and evaluations have run.
    parents = {stage.parent for stage in stages}
    waiting = {one.name for one in stages if one.name in parents or _has_batches(one)}
    others = sorted(by_stage[name] for name in by_stage.keys() - kept - waiting)
    passing = sum(by_stage[name] for name in waiting - kept) + sum(others[-(at_once + undecided) :])
    # Of the stages in one chain, only one runs at a time.
    running = min(at_once, len(by_stage.keys() - parents))
    checkpoints = sorted(_checkpoints_to_come(plan.out, stage) for stage in stages)
    folder = _existing(plan.out)
    free, quota = shutil.disk_usage(folder).free, reported_room(folder) if stages else None
    return DiskEstimate(
        models=sum(by_stage[name] for name in kept) + adapted,
        results=results,
        passing_models=passing,
        checkpoints=sum(checkpoints[-running:]),
        free=free if quota is None else min(free, quota),
        is_quota=quota is not None and quota < free,
        is_assumed=any(stage.folder is None for stage in stages),
    )


def require_room(disk: DiskEstimate, manifest: Manifest) -> None:
    """Raise a UserError if the grid's `out` cannot hold what the launch will write."""
    if 0 < disk.total <= disk.free and not disk.is_quota:
        room = tried_room(_existing(manifest.out), disk.total)
        disk = disk if room is None else replace(disk, free=room, is_quota=True)
    if disk.total <= disk.free:
        return
    remedies = ["Choose another `out`"]
    if disk.is_quota:
        remedies.append("ask for a larger quota")
    if disk.models > disk.results and manifest.keep_models in ("all", "final"):
        remedies.append("set keep_models=best")
    if disk.total - disk.checkpoints <= disk.free and manifest.at_once > 1:
        remedies.append(f"have fewer checkpoints at a time, with --jobs below {manifest.at_once}")
    raise UserError(f"{manifest.name} needs {disk}. {', or '.join(remedies)}")


def _existing(out: Path) -> Path:
    return next(folder for folder in (out, *out.parents) if exists(folder))


def _checkpoints_to_come(out: Path, stage: PlannedModel) -> int:
    if not stage.workload.steps:
        return 0
    there = 0
    for path in descendants(StageFolder(out, stage.name).partial / "checkpoints"):
        with suppress(FileNotFoundError):
            there += path.stat().st_size
    return max(0, _CHECKPOINTS * checkpoint_bytes(stage) - there)


def _base_stage(plan: Plan, name: str) -> str | None:
    """The stage that has this one's whole weights: itself, or else its adapter's base."""
    stage = plan.models[name]
    if not stage.workload.settings.lora:
        return name
    return stage.parent and _base_stage(plan, stage.parent)


def _has_batches(model: PlannedModel) -> bool:
    return bool(model.evaluations.keys() - model.with_stage)


def _kept(grid: Manifest, plan: Plan, sizes: Mapping[str, int]) -> tuple[set[str], int]:
    """The stages to be trained whose models stay, and how many more may await their cell's mean.

    Which cell is best is not known yet, so the one that takes the most stands in for it.
    """
    others = [other for other in Manifest.every(plan.out) if other.name != grid.name]
    kept = {name for one in (grid, *others) for name in one.jobs.kept}
    if grid.keep_models != "best":
        return kept & sizes.keys(), 0
    candidates: dict[str | None, list[set[str]]] = {}
    for cell in grid.cells:
        for name in cell.stages:
            target = plan.models[name].tasks.get(cell.facts.target or "")
            if target and target.dev:
                with_parent = {name, grid.parents[name] or name} & sizes.keys()
                candidates.setdefault(cell.facts.target, []).append(with_parent)
            else:
                kept.update(grid.with_ancestors(name))
    for some in candidates.values():
        kept |= max(some, key=lambda names: sum(sizes[name] for name in names))
    # Stages need not run in the order of their cells, so any cell may be waiting for a last seed.
    return kept & sizes.keys(), sum(len(cell.models) - 1 for cell in grid.cells)
