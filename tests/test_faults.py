"""Kills, signals and damage, through the command line."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import metalearn
from metalearn.engine.loop import Loop
from metalearn.errors import EXIT_INTERRUPTED, UserError
from tests.helpers import (
    AUXILIARY,
    COMMAND,
    assert_same_weights,
    cli_json,
    metrics,
    starts,
    wait_for,
    weights,
    write_config,
)

REPTILE = {"method": "reptile", "shot": 2, "queue": 2, "adam_state": "keep", "outer_momentum": 0.5}


@pytest.fixture
def lifelike(base):
    """Everything that a resume must reproduce: dropout, bf16, and a choice on dev."""
    train = {"tasks": AUXILIARY, "lr": 1e-3, "steps": 12, "eval_every": 3}
    return base | {"precision": "bf16", "dropout": 0.1, "train": train, "checkpoint": {"steps": 4}}


def start_and_wait_for_checkpoint(config, out, after=0):
    process = subprocess.Popen([*COMMAND, "run", config], stderr=subprocess.PIPE, text=True)

    def saved():
        assert process.poll() is None, process.stderr.read()
        return any(int(path.name[5:]) > after for path in Path(out).glob("*.partial/checkpoints/step-*"))

    wait_for(saved)
    return process, psutil.Process(process.pid).children()


def last_checkpoint(out):
    return max(int(path.name[5:]) for path in Path(out).glob("*.partial/checkpoints/step-*"))


def assert_identical(actual, expected):
    assert_same_weights(weights(actual), weights(expected))
    assert metrics(actual) == metrics(expected)
    assert (actual["scores"], actual["best_step"]) == (expected["scores"], expected["best_step"])


def test_sigkill_then_the_same_command_gives_bit_identical_weights(lifelike, tmp_path):
    lifelike["train"] |= REPTILE | {"steps": 40}
    config = write_config(tmp_path / "run.yaml", lifelike)
    process, _ = start_and_wait_for_checkpoint(config, lifelike["out"])
    process.kill()
    process.communicate()
    (resumed,) = metalearn.run(config)["stages"]
    assert 0 < starts(resumed)[1]["step"] < 40
    assert_identical(resumed, metalearn.run(config, {"out": tmp_path / "calm"})["stages"][0])


def test_two_ranks_survive_a_killed_rank_a_killed_launcher_and_ctrl_c(lifelike, tmp_path):
    lifelike["train"] |= REPTILE | {"steps": 80, "eval_every": 10}
    config, out = write_config(tmp_path / "run.yaml", lifelike | {"parallel": {"ranks": 2}}), lifelike["out"]

    process, ranks = start_and_wait_for_checkpoint(config, out)
    ranks[1].kill()
    assert "was killed by SIGKILL" in process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert not psutil.wait_procs(ranks, timeout=20)[1]

    process, ranks = start_and_wait_for_checkpoint(config, out, after=last_checkpoint(out))
    process.kill()
    process.communicate(timeout=60)  # returns only when the ranks, which share its stderr, are gone too

    process, _ = start_and_wait_for_checkpoint(config, out, after=last_checkpoint(out))
    process.send_signal(signal.SIGINT)
    messages = process.communicate(timeout=60)[1]
    assert process.returncode == EXIT_INTERRUPTED
    assert f"saved after step {last_checkpoint(out)} of 80" in messages
    assert "Traceback" not in messages

    (resumed,) = cli_json("run", config)["stages"]
    assert len(starts(resumed)) == 4
    assert_identical(resumed, cli_json("run", config, f"out={tmp_path / 'calm'}")["stages"][0])


class Crash(Exception):
    pass


def crash_after(monkeypatch, settings, step):
    log = Loop._log

    def crashing(loop, record):
        log(loop, record)
        if record["step"] == step:
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Loop, "_log", crashing)
        metalearn.run(settings)


@pytest.mark.parametrize(
    "method", [{}, {"method": "protonet", "shot": 2}, {"method": "reptile", "shot": 2, "update": "serial"}], ids=str
)
@pytest.mark.parametrize("damaged", [None, "weights.safetensors", "state.json"])
def test_a_resume_is_exact_and_passes_over_a_damaged_checkpoint(lifelike, tmp_path, monkeypatch, method, damaged):
    lifelike["train"] |= method
    crash_after(monkeypatch, lifelike, step=10)
    if damaged:
        (file,) = Path(lifelike["out"]).glob(f"*.partial/checkpoints/step-*8/{damaged}")
        os.truncate(file, file.stat().st_size - 5)
    (resumed,) = metalearn.run(lifelike)["stages"]
    assert starts(resumed)[1]["step"] == (4 if damaged else 8)
    assert_identical(resumed, metalearn.run(lifelike, {"out": tmp_path / "calm"})["stages"][0])


def test_divergence_fails_the_stage_and_keeps_the_last_good_checkpoint(lifelike, monkeypatch):
    from safetensors.torch import load_file

    from metalearn.engine.method import Method

    monkeypatch.setattr(Method, "lr", lambda _, step: 1e-3 if step < 7 else float("inf"))
    with pytest.raises(UserError, match="diverged at step 8"):
        metalearn.run(lifelike)
    (file,) = Path(lifelike["out"]).glob("*.partial/checkpoints/step-*/weights.safetensors")
    assert all(tensor.isfinite().all() for tensor in load_file(file).values())
    assert not list(Path(lifelike["out"]).glob("*/result.json"))
