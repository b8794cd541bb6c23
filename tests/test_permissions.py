"""A colleague can read and carry on a run, if the umask allows it."""

import os
import stat

import pytest

import metalearn
from metalearn.engine.checkpoints import Checkpoints
from metalearn.paths import descendants


@pytest.fixture
def shared_umask():
    before = os.umask(0o007)
    yield
    os.umask(before)


def modes(folder):
    return {path: stat.S_IMODE(path.stat().st_mode) for path in descendants(folder)}


def test_all_that_a_run_writes_follows_the_umask(base, tmp_path, monkeypatch, shared_umask):
    found, save = {}, Checkpoints.save

    def save_and_look(*arguments):
        save(*arguments)
        found.update(modes(tmp_path))

    monkeypatch.setattr(Checkpoints, "save", save_and_look)
    settings = {
        "cache": str(tmp_path / "cache"),
        "checkpoint": {"steps": 1},
        "max_rows": {"train": 30, "dev": 6, "test": 6},
        "train": {"tasks": ["nli-en", "topics-en"], "steps": 2},
        "evaluate": {
            "shots": 1,
            "draws": 1,
            "adapt": "finetune",
            "finetune": {"steps": 1},
            "save_models": True,
        },
    }
    metalearn.run(base | settings)
    found |= modes(tmp_path)
    assert {"model.safetensors", "heads.safetensors", "ids.npy"} <= {path.name for path in found}
    assert any(path.match("step-*/*.safetensors") for path in found)
    leases = {mode for path, mode in found.items() if path.suffix == ".lease"}
    assert leases == {0o640}, "others only read a lease, or replace it"
    others = {str(path): oct(mode) for path, mode in found.items() if path.suffix != ".lease"}
    assert not {path: mode for path, mode in others.items() if mode not in ("0o660", "0o770")}
