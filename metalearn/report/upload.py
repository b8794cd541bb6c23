"""Copying what is on disk into a W&B run. Logging, resuming and syncing later are all this one copy."""

import logging
import os
from pathlib import Path
from typing import Any, Self

import wandb

from metalearn.errors import UserError, describe
from metalearn.experiments.folders import StageFolder
from metalearn.experiments.manifest import Manifest
from metalearn.files import is_held, remove
from metalearn.report.follow import MetricsReader
from metalearn.report.tables import cell_results, record_rows
from metalearn.report.tracking import TrackedRun, summary_run

log = logging.getLogger(__name__)

_SECONDS_TO_CONNECT, _SECONDS_TO_UPLOAD = 15, 30


def logged_in() -> bool:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.pop("WANDB_MODE", None)  # already taken into the settings, and `sync` must get past it
    return bool(wandb.login(prompt=False, verify=False))


class Upload:
    def __init__(self, run: TrackedRun, online: bool, seconds_to_upload: float = _SECONDS_TO_UPLOAD) -> None:
        self._run, self._online = run, online
        # An offline run cannot be continued, so it is written again whole.
        for earlier in (run.folder / "wandb").glob("offline-run-*"):
            remove(earlier)
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        settings = wandb.Settings(
            init_timeout=_SECONDS_TO_CONNECT if online else 90,
            finish_timeout=seconds_to_upload if online else 0,
            finish_timeout_raises=True,
            # Output, command lines and diffs could hold examples or secrets.
            console="off",
            save_code=False,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
            silent=True,
        )
        self._wandb = wandb.init(
            mode="online" if online else "offline",
            dir=run.folder,
            project=run.wandb["project"],
            entity=run.wandb["entity"],
            id=run.id,
            resume="allow" if online else None,
            name=run.name,
            group=run.group,
            job_type=run.kind,
            reinit="create_new",
            settings=settings,
        )
        self._wandb.config.update({key: value for key, value in run.config.items() if key not in self._wandb.config})
        self._already_there = self._wandb.step  # the server says where a resumed run has got to
        self._folders = [StageFolder(run.out, name) for name in run.stages]
        self._readers = [MetricsReader(folder) for folder in self._folders]
        for role in {name.partition("-")[0] for name in run.stages}:
            self._wandb.define_metric(f"{role}/*", step_metric=f"{role}/step")

    @classmethod
    def online_if_possible(cls, run: TrackedRun) -> Self:
        try:
            return cls(run, online=True)
        except wandb.Error as error:
            print(f"Logging offline: {describe(error)}", flush=True)
            return cls(run, online=False)

    def catch_up(self) -> bool:
        """Log the steps that are new. Returns whether every stage has finished, and is now logged in full."""
        earlier_steps = 0
        for folder, reader in zip(self._folders, self._readers, strict=True):
            done, role = folder.done, folder.name.partition("-")[0]
            for record in reader.new_records():
                rates = {
                    f"{unit}_per_second": record[unit] / max(record["seconds"], 1e-4) for unit in ("pairs", "tokens")
                }
                self._log(
                    {f"{role}/{key}": value for key, value in (record | rates).items()}, earlier_steps + record["step"]
                )
            if not done:
                return False
            earlier_steps += reader.last_step
        return True

    def finish(self, ending: str) -> None:
        whole = self.catch_up()
        if self._run.kind == "summary":
            self._wandb.log(_grid_summary(Manifest.load(self._run.out, str(self._run.group))))
        elif whole:
            self._log_scores()
        elif ending == "interrupted":
            self._wandb.mark_preempting()  # a sweep then hands the trial out again
        self._wandb.finish(exit_code=0 if whole else 1)
        if self._online and whole:
            self._run.synced.touch()

    def _log(self, values: dict[str, Any], step: int) -> None:
        if step >= self._already_there:
            self._wandb.log(values, step=step, commit=True)

    def _log_scores(self) -> None:
        result = self._folders[-1].result()
        # A sweep must not be steered by test scores, not even by eye.
        shown = ("dev",) if self._run.kind == "trial" else ("dev", "test")
        scores = {
            f"{split}/{task}/{metric}": value
            for task, splits in result["scores"].items()
            for split, figures in splits.items()
            for metric, value in figures.items()
            if split in shown
        }
        if result["dev_score"] is not None:
            scores["dev_score"] = result["dev_score"]
        self._log(scores, sum(reader.last_step for reader in self._readers) + 1)
        self._wandb.summary.update(scores)


def _grid_summary(manifest: Manifest) -> dict[str, Any]:
    from metalearn.report.heatmaps import draw, panels

    results = cell_results(manifest)
    header, rows = record_rows(results)
    summary: dict[str, Any] = {
        "cells_done": sum(result.seeds == len(result.cell.stages) > 0 for result in results),
        "cells": wandb.Table(columns=list[str | int](header), data=rows),
    }
    for split in ("dev", "test"):
        if found := panels(results, split):
            scores = [score for panel in found.values() for score in panel.values()]
            figures = {title: draw(title, panel, min(scores), max(scores)) for title, panel in found.items()}
            summary[f"{split}_by_shot_and_language"] = [
                wandb.Image(figure, caption=title) for title, figure in figures.items()
            ]
    return summary


def sync(out: Path) -> list[str]:
    """Send the server whatever it lacks of the runs in `out`. Returns their names."""
    if not logged_in():
        raise UserError("you are not logged in to W&B. Run `wandb login` first")
    for manifest in Manifest.every(out):
        if manifest.wandb["mode"] != "disabled" and not (run := summary_run(manifest)).synced.exists():
            run.save()
    sent = []
    for run in (TrackedRun.load(path.parent) for path in sorted(out.glob("wandb/*/run.json"))):
        if run.synced.exists() or any(is_held(StageFolder(out, name).lock) for name in run.stages):
            continue
        log.info("Sending %s", run.name)
        try:
            Upload(run, online=True, seconds_to_upload=600).finish("failed")
        except (wandb.Error, TimeoutError) as error:
            raise UserError(f"W&B did not take {run.name} ({describe(error)}). Nothing is lost: try again") from None
        sent.append(run.name)
    return sent
