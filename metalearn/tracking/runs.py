"""Starting W&B runs.

A separate process uploads each run from the disk, so W&B can never hold up training.
"""

import logging
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from metalearn.config.documents import PACKAGE
from metalearn.config.settings import Runtime
from metalearn.errors import Interrupted, TrialStopped
from metalearn.files import read_versioned
from metalearn.paths import exists
from metalearn.records import StoredRecord
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import Manifest
lazy from metalearn.runs.execute import Work
lazy from metalearn.runs.facts import recipe_facts

log = logging.getLogger(__name__)

TRIAL_VARIABLES = ("WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_SERVICE")
_SECONDS_TO_FINISH = 60


class TrackedRun(StoredRecord):
    """What a W&B run shows. It is kept in out/wandb/KEY, so that the run can be made again."""

    FORMAT = 1

    out: Path = Field(exclude=True)
    key: str = Field(exclude=True)
    id: str
    name: str
    kind: str
    """The stage's section, `trial` or `summary`."""
    group: str | None
    wandb: dict[str, Any]
    config: dict[str, Any] = {}
    stages: list[str] = []

    @property
    def folder(self) -> Path:
        return self.out / "wandb" / self.key

    @property
    def synced(self) -> Path:
        """Exists once the server has the whole run."""
        return self.folder / "synced"

    @property
    def stopped(self) -> Path:
        """Exists if the sweep's server has stopped this trial."""
        return self.folder / "stopped"

    def save(self) -> None:
        self.write(self.folder / "run.json")
        self.synced.unlink(missing_ok=True)
        self.stopped.unlink(missing_ok=True)

    def with_new_id(self) -> Self:
        """Save and return it under another id."""
        renamed = self.model_copy(update={"id": _new_id()})
        renamed.save()
        return renamed

    @classmethod
    def load(cls, folder: Path) -> Self:
        record = read_versioned(folder / "run.json", cls.FORMAT)
        return cls.model_validate(record | {"out": folder.parent.parent, "key": folder.name})


def in_sweep() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID"))


def tracked_stage(work: Work, runtime: Runtime, group: str | None) -> AbstractContextManager[None]:
    if runtime.wandb.mode == "disabled" or work.stage is None:
        return nullcontext()
    out, name = runtime.out, work.model
    run = TrackedRun(
        out=out,
        key=name,
        id=_run_id(out, name, carry_on=exists(StageFolder(out, name).partial)),
        name=name,
        kind=work.stage.recipe.label,
        group=group,
        wandb=runtime.wandb.model_dump(),
        config=_config(work),
        stages=[name],
    )
    return _tracked(run)


def tracked_trial(stages: Sequence[Work], runtime: Runtime) -> AbstractContextManager[None]:
    run = TrackedRun(
        out=runtime.out,
        key=f"trial-{os.environ['WANDB_RUN_ID']}",
        id=os.environ["WANDB_RUN_ID"],
        name=stages[-1].model,
        kind="trial",
        group=os.environ["WANDB_SWEEP_ID"],
        wandb=runtime.wandb.model_dump(),
        config=_config(stages[-1]),
        stages=[work.model for work in stages],
    )
    return nullcontext() if runtime.wandb.mode == "disabled" else _tracked(run)


def summary_run(manifest: Manifest) -> TrackedRun:
    key = f"summary-{manifest.name}"
    return TrackedRun(
        out=manifest.out,
        key=key,
        id=_run_id(manifest.out, key, carry_on=True),
        name=f"{manifest.name} summary",
        kind="summary",
        group=manifest.name,
        wandb=manifest.wandb,
    )


def log_summary(manifest: Manifest) -> None:
    if manifest.wandb["mode"] != "disabled":
        with _tracked(summary_run(manifest)):
            pass


def _run_id(out: Path, key: str, carry_on: bool) -> str:
    folder = out / "wandb" / key
    return TrackedRun.load(folder).id if carry_on and exists(folder / "run.json") else _new_id()


def _new_id() -> str:
    """It is random, because W&B never reuses the id of a deleted run."""
    return uuid.uuid4().hex[:16]


def _config(work: Work) -> dict[str, Any]:
    """Return the run's W&B config, with no example's text and no data file's path or address."""
    assert work.stage
    recipe = work.stage.recipe
    facts = recipe_facts(recipe).model_dump()
    for request in work.requests:
        if request.data.name == recipe.target:
            facts["zero_shot"] = request.exposure.is_nothing
            facts["saw"] = request.exposure.text()
    common = recipe.model_dump(
        mode="json", include={"precision", "dropout", "max_length", "max_rows"}
    )
    names = {"stage": work.model, "parent": work.stage.parent}
    return facts | common | names | {"settings": {one.label: one.settings for one in recipe.chain}}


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
        if ending == b"interrupted" and exists(run.stopped):
            raise TrialStopped(f"W&B stopped the trial {run.id}") from None
