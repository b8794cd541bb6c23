"""A shared disk that answers with ESTALE or EIO.

That may stop a command, and must never cost finished work.
"""

import errno
import io
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import metalearn
from metalearn.cluster.gather import gather
from metalearn.cluster.launch import Launch
from metalearn.cluster.local import LocalRunner
from metalearn.config.grid import Grid
from metalearn.engine.loop import Loop
from metalearn.errors import UserError
from metalearn.runs.folders import StageFolder
from metalearn.runs.locks import Lock, is_held
from tests.helpers import starts, wait_for_a_step
from tests.test_faults import crash_after


@contextmanager
def failing(bad=None, number=errno.ESTALE):
    """Every look at the path `bad` fails. Yields the paths that were looked at."""
    seen = set()

    def guarded(function):
        def call(path=".", *arguments, **options):
            if isinstance(path, str | Path):
                seen.add(Path(path))
                if Path(path) == bad:
                    raise OSError(number, os.strerror(number), str(path))
            return function(path, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((os, "stat"), (os, "lstat"), (os, "scandir"), (io, "open")):
            patch.setattr(module, name, guarded(getattr(module, name)))
        yield seen


def with_each_path_failing(out, action, number=errno.ESTALE):
    """Run `action` on a fresh copy of `out`, once for each path there that it looks at.

    Yields after each run.
    """
    original = shutil.copytree(out, out.with_name("original"))
    with failing() as seen:
        action()
    paths = sorted(
        path for path in seen if path.is_relative_to(out) and not path.match(".????????.*")
    )
    assert len(paths) > 3
    for path in paths:
        shutil.rmtree(out)
        shutil.copytree(original, out)
        with suppress(OSError, UserError), failing(path, number):
            action()
        yield path


def stage_files(out):
    return {path: path.read_bytes() for path in out.glob("*-*-*/**/*") if path.is_file()}


def grid_of(settings, name="grid"):
    return Grid(name, dict(settings), Path.cwd(), {}, None)


@pytest.fixture
def two_stages(base):
    return base | {
        "train": {"tasks": ["nli-en"], "steps": 1},
        "finetune": {"steps": 1},
        "max_rows": {"dev": 9},
    }


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO])
@pytest.mark.parametrize("command", ["run", "grid"])
def test_finished_stages_are_neither_trained_again_nor_changed(
    two_stages, monkeypatch, command, number
):
    metalearn.run(two_stages)
    out = Path(two_stages["out"])
    before = stage_files(out)
    for trainer in (Loop, LocalRunner):
        monkeypatch.setattr(
            trainer, "run", lambda *_: pytest.fail("a finished stage was trained again")
        )
    actions = {
        "run": lambda: metalearn.run(two_stages),
        "grid": lambda: Launch(grid_of(two_stages)).go(),
    }
    for path in with_each_path_failing(out, actions[command], number):
        assert stage_files(out) == before, path


def test_publishing_does_not_replace_a_finished_stage(two_stages):
    stage = metalearn.run(two_stages)["stages"][0]
    folder = StageFolder(Path(two_stages["out"]), stage["name"])
    shutil.copytree(folder.path, folder.partial)
    before = stage_files(folder.out)
    with pytest.raises(OSError, match="Stale file handle"), failing(folder.path / "result.json"):
        folder.publish()
    assert stage_files(folder.out) == before


def test_a_half_done_stage_never_goes_back(base, monkeypatch):
    settings = base | {"finetune": {"steps": 6}, "checkpoint": {"steps": 2}}
    crash_after(monkeypatch, settings, step=5)
    out, resumed_at = Path(base["out"]), []

    def note_and_stop(loop, *_):
        resumed_at.append(loop.progress.step)
        raise UserError("far enough")

    def resume():
        with suppress(UserError):
            metalearn.run(settings)

    monkeypatch.setattr(Loop, "run", note_and_stop)
    for path in with_each_path_failing(out, resume):
        assert set(resumed_at) == {4}, path
        assert len(list(out.glob("*.partial/checkpoints/step-*"))) == 2, path


def test_a_checkpoint_that_cannot_be_opened_is_not_taken_for_damaged(base, monkeypatch):
    settings = base | {"finetune": {"steps": 6}, "checkpoint": {"steps": 4}}
    crash_after(monkeypatch, settings, step=5)
    (file,) = Path(base["out"]).glob("*.partial/checkpoints/step-*/weights.safetensors")
    aside = file.rename(file.with_name("aside"))
    file.symlink_to(file)  # a real error, which safetensors' own code meets too
    with pytest.raises(OSError, match="symbolic links"):
        metalearn.run(settings)
    aside.replace(file)
    assert starts(metalearn.run(settings)["stages"][0])[1]["step"] == 4


def test_a_model_that_another_grid_waits_for_is_not_pruned(two_stages):
    launch = Launch(grid_of(two_stages))
    launch.go()
    out, parent = launch.manifest.out, next(iter(launch.manifest.parents))
    launch.manifest.model_copy(
        update={"name": "other", "parents": {parent: None, "finetune-waiting": parent}}
    ).save()
    for path in with_each_path_failing(
        out, lambda: gather(launch.manifest.model_copy(update={"keep_models": "none"}))
    ):
        assert (out / parent / "model").exists(), path


def test_a_held_lock_never_looks_free(tmp_path):
    lock = Lock(tmp_path / "lock")
    assert lock.try_to_take()
    with pytest.raises(OSError, match="Input/output"), failing(tmp_path / "lock", errno.EIO):
        is_held(tmp_path / "lock")
    lock.release()
    assert not is_held(tmp_path / "lock")


def test_running_stages_are_saved_when_their_launcher_meets_an_error(base, monkeypatch):
    def fail_once_it_trains(_):
        wait_for_a_step(base["out"])
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    monkeypatch.setattr(
        StageFolder,
        "progress",
        lambda folder: folder.partial.exists() and fail_once_it_trains(folder),
    )
    monkeypatch.setattr("metalearn.cluster.local._SECONDS_BETWEEN_REPORTS", 0)
    with pytest.raises(OSError, match="Stale file handle"):
        Launch(grid_of(base | {"finetune": {"steps": 10**6}})).go()
    assert list(Path(base["out"]).glob("*.partial/checkpoints/step-*/state.json"))
