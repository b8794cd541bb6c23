"""Starting W&B runs. Each is kept by a process of its own that reads the disk, so it can never hold up training."""

import logging
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from metalearn.config.documents import PACKAGE
from metalearn.config.settings import Runtime
from metalearn.errors import Interrupted
from metalearn.files import read_versioned, write_json
from metalearn.paths import exists
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import Manifest
lazy from metalearn.training.stage import Stage

log = logging.getLogger(__name__)

FORMAT = 1
TRIAL_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_SERVICE")
_SECONDS_TO_FINISH = 60


@dataclass(frozen=True)
class TrackedRun:
    """What a W&B run shows. It is kept in out/wandb/KEY, so that the run can be made again from the disk."""

    out: Path
    key: str
    id: str
    name: str
    kind: str
    """train, finetune, trial or summary."""
    group: str | None
    wandb: dict[str, Any]
    config: dict[str, Any] = field(default_factory=dict)
    stages: list[str] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return self.out / "wandb" / self.key

    @property
    def synced(self) -> Path:
        """Exists once the server has the whole run."""
        return self.folder / "synced"

    def save(self) -> None:
        record = {key: value for key, value in asdict(self).items() if key not in ("out", "key")}
        write_json(self.folder / "run.json", {"format": FORMAT, **record})
        self.synced.unlink(missing_ok=True)

    @classmethod
    def load(cls, folder: Path) -> Self:
        record = read_versioned(folder / "run.json", FORMAT)
        del record["format"]
        return cls(folder.parent.parent, folder.name, **record)


def in_sweep() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID"))


def tracked_stage(
    stage: Stage, runtime: Runtime, group: str | None
) -> AbstractContextManager[None]:
    if runtime.wandb.mode == "disabled":
        return nullcontext()
    out, name = runtime.out, stage.name
    run_id = _run_id(out, name, carry_on=exists(StageFolder(out, name).partial))
    return _tracked(
        TrackedRun(
            out,
            name,
            run_id,
            name,
            stage.recipe.role,
            group,
            runtime.wandb.model_dump(),
            _config(stage),
            [name],
        )
    )


def tracked_trial(stages: Sequence[Stage], runtime: Runtime) -> AbstractContextManager[None]:
    run_id, names = os.environ["WANDB_RUN_ID"], [stage.name for stage in stages]
    settings, sweep = runtime.wandb.model_dump(), os.environ["WANDB_SWEEP_ID"]
    run = TrackedRun(
        runtime.out,
        f"trial-{run_id}",
        run_id,
        names[-1],
        "trial",
        sweep,
        settings,
        _config(stages[-1]),
        names,
    )
    return nullcontext() if runtime.wandb.mode == "disabled" else _tracked(run)


def summary_run(manifest: Manifest) -> TrackedRun:
    key, name = f"summary-{manifest.name}", manifest.name
    return TrackedRun(
        manifest.out,
        key,
        _run_id(manifest.out, key, carry_on=True),
        f"{name} summary",
        "summary",
        name,
        manifest.wandb,
    )


def log_summary(manifest: Manifest) -> None:
    if manifest.wandb["mode"] != "disabled":
        with _tracked(summary_run(manifest)):
            pass


def _run_id(out: Path, key: str, carry_on: bool) -> str:
    """Random rather than the stage's name, because W&B never lets the id of a deleted run be used again."""
    folder = out / "wandb" / key
    return (
        TrackedRun.load(folder).id
        if carry_on and exists(folder / "run.json")
        else uuid.uuid4().hex[:16]
    )


def _config(stage: Stage) -> dict[str, Any]:
    """Settings and names alone: no example's text, and no data file's path or address."""
    recipe = stage.recipe
    stages = {one.role: one.settings for one in filter(None, [recipe.parent, recipe])}
    common = recipe.model_dump(
        mode="json", include={"precision", "dropout", "max_length", "max_rows"}
    )
    facts = recipe.facts | {"zero_shot": stage.is_zero_shot(recipe.target)}
    return {**facts, **common, "settings": stages, "stage": stage.name, "parent": stage.parent}


@contextmanager
def _tracked(run: TrackedRun) -> Iterator[None]:
    run.save()
    hidden = ("WANDB_SERVICE",) if run.kind == "trial" else TRIAL_VARIABLES
    environment = {key: value for key, value in os.environ.items() if key not in hidden}
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(PACKAGE.parent), os.environ.get("PYTHONPATH")])
    )
    command = [sys.executable, "-P", "-m", "metalearn.tracking.tracker", str(run.folder)]
    with (run.folder / "tracker.log").open("ab") as output:
        tracker = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    ending = b"failed"
    try:
        yield
        ending = b"finished"
    except Interrupted:
        ending = b"interrupted"
        raise
    finally:
        with suppress(subprocess.TimeoutExpired):
            tracker.communicate(ending, timeout=_SECONDS_TO_FINISH)
        if tracker.poll() is None:
            os.killpg(tracker.pid, signal.SIGKILL)
        if tracker.wait():
            log.warning(
                "W&B may not have all of %s. Nothing is lost: `metalearn sync` sends it later",
                run.name,
            )
