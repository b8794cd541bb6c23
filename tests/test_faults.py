"""Kills, signals and damage, through the command line."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
lazy from safetensors.torch import load_file

import metalearn
from metalearn.engine.loop import Loop
from metalearn.engine.world import World, joined_world, resolve_precision
from metalearn.errors import UserError
from tests import kills
from tests.helpers import AUXILIARY, COMMAND, ROOT, assert_identical, starts, wait_for, write_config
lazy from metalearn.engine.method import Method


@pytest.fixture
def lifelike(base):
    """Everything that a resume must reproduce: dropout, bf16, and a choice on dev."""
    train = {"tasks": AUXILIARY, "lr": 1e-3, "steps": 12, "eval_every": 3}
    return base | {"precision": "bf16", "dropout": 0.1, "train": train, "checkpoint": {"steps": 4}}


def test_a_run_survives_kills_in_every_phase(tiny, tmp_path):
    """The quick form. `python -m tests.kills` is the long one."""
    aim = random.Random(8)  # its last kill comes as publishing starts, so the run cannot end first
    survived = kills.trial(tiny(), tmp_path, "reptile", ranks=2, random=aim, phases=kills.PHASES)
    assert [kill.phase for kill in survived] == list(kills.PHASES)


def test_a_sum_that_another_sums_timeout_cut_off_is_a_hang_too():
    """gloo's words when that race goes one way, which a hung rank meets only now and then."""
    with (
        pytest.raises(UserError, match="seems to hang"),
        joined_world() as world,
        world.explaining_lost_ranks(),
    ):
        raise RuntimeError("Application timeout caused pair closure")


def test_a_hung_rank_fails_the_run_and_listens_on_loopback_alone(lifelike, tmp_path):
    lifelike["train"] |= kills.METHODS["reptile"] | {"steps": 10**6}
    config = write_config(
        tmp_path / "run.yaml", lifelike | {"parallel": {"ranks": 2, "timeout_minutes": 0.2}}
    )
    with subprocess.Popen([*COMMAND, "run", config], stderr=subprocess.PIPE, text=True) as launcher:
        wait_for(lambda: list(Path(lifelike["out"]).glob("*.partial/checkpoints/step-*")))
        ranks = psutil.Process(launcher.pid).children()
        sockets = [
            one for process in (ranks[0].parent(), *ranks) for one in process.net_connections()
        ]
        ranks[1].suspend()
        messages = launcher.communicate(timeout=90)[1]
    assert {one.laddr.ip for one in sockets} == {"127.0.0.1"}
    assert (
        launcher.returncode == 1
        and "which seems to hang" in messages
        and "Traceback" not in messages
    )
    assert not psutil.wait_procs(ranks, timeout=20)[1]


@pytest.fixture
def resize_disk(lifelike):
    """Makes `out` a disk of its own, of any size."""
    Path(out := lifelike["out"]).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", out], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield lambda size: subprocess.run(["mount", "-o", f"remount,size={size}", out], check=True)
    subprocess.run(["umount", "--lazy", out], check=True)


def test_a_full_disk_is_named_and_loses_nothing(lifelike, tmp_path, resize_disk):
    lifelike |= {"max_rows": {"dev": 20}, "checkpoint": {"steps": 12}}
    failed_on = set()
    for size in range(8192, 2**22, 24576):
        resize_disk(size)
        try:
            (stage,) = metalearn.run(lifelike)["stages"]
            break
        except OSError as error:
            assert "No space left" in str(error) and lifelike["out"] in str(error)
            failed_on |= {
                part
                for part in ("checkpoints", "predictions", "model")
                if f".partial/{part}" in str(error)
            }
    assert failed_on == {"checkpoints", "predictions", "model"}
    assert_identical(stage, metalearn.run(lifelike, {"out": tmp_path / "calm"})["stages"][0])


def test_eight_jobs_share_a_cold_cache_and_a_stage_without_flock(lifelike, tmp_path, server):
    task = {"train": f"{server[0]}/en.dev.tsv"}
    lifelike |= {
        "cache": str(tmp_path / "cache"),
        "tasks": {"nli-en": task},
        "max_rows": {"dev": 20},
    }
    config = write_config(tmp_path / "run.yaml", lifelike)
    done = subprocess.run(
        [sys.executable, "-m", "tests.without_flock", config], cwd=ROOT, stdout=subprocess.PIPE
    )
    stages = json.loads(done.stdout)
    stages = [stage | {"reused": None} for stage in stages]
    assert stages == [stages[0]] * 8 and len(starts(stages[0])) == 1
    assert not [*tmp_path.rglob(".????????.*"), *tmp_path.rglob("*.lease")]
    calm = {"out": tmp_path / "calm", "cache": tmp_path / "own cache"}
    assert_identical(stages[0], metalearn.run(lifelike, calm)["stages"][0])


def test_memory_stays_flat_over_5000_steps(lifelike, monkeypatch):
    log, resident = Loop._log, {}

    def measuring(loop, record):
        log(loop, record)
        if record["step"] % 1000 == 0:
            resident[record["step"]] = psutil.Process().memory_info().rss

    monkeypatch.setattr(Loop, "_log", measuring)
    train = lifelike["train"] | {"steps": 5000, "batch_size": 2, "eval_every": 500}
    metalearn.run(
        lifelike | {"train": train, "checkpoint": {"steps": 500}, "max_rows": {"dev": 20}}
    )
    assert resident[5000] - resident[1000] < 4 * 2**20  # a kilobyte in each step would be too much


def test_memory_stays_flat_over_many_shapes():
    """In a process of its own, because the libraries size their caches once."""
    if resolve_precision("auto", World(torch.device("cpu"), alone=True)) != torch.bfloat16:
        pytest.skip("this CPU has no bf16, and emulating it takes memory of its own")
    script = (
        "import psutil, torch\n"
        "from metalearn.engine.world import claim_device\n"
        "claim_device()\n"
        "for rows in range(100, 600):\n"
        "    torch.ones(rows, 128, dtype=torch.bfloat16) @ torch.ones(128, 128, "
        "dtype=torch.bfloat16)\n"
        "    print(psutil.Process().memory_info().rss)\n"
    )
    unset = {
        name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")
    }
    done = subprocess.run(
        [sys.executable, "-c", script], env=unset, cwd=ROOT, capture_output=True, check=True
    )
    resident = list(map(int, done.stdout.split()))
    assert (
        resident[-1] - resident[100] < 64 * 2**20
    )  # with either cache at its usual size, over 150 MB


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
    "method",
    [{}, {"method": "protonet", "shot": 2}, {"method": "reptile", "shot": 2, "update": "serial"}],
    ids=str,
)
@pytest.mark.parametrize("damaged", [None, "weights.safetensors", "state.json"])
def test_a_resume_is_exact_and_passes_over_a_damaged_checkpoint(
    lifelike, tmp_path, monkeypatch, method, damaged
):
    lifelike["train"] |= method
    crash_after(monkeypatch, lifelike, step=10)
    if damaged:
        (file,) = Path(lifelike["out"]).glob(f"*.partial/checkpoints/step-*8/{damaged}")
        os.truncate(file, file.stat().st_size - 5)
    (resumed,) = metalearn.run(lifelike)["stages"]
    assert starts(resumed)[1]["step"] == (4 if damaged else 8)
    assert_identical(resumed, metalearn.run(lifelike, {"out": tmp_path / "calm"})["stages"][0])


def test_divergence_fails_the_stage_and_keeps_the_last_good_checkpoint(lifelike, monkeypatch):
    monkeypatch.setattr(Method, "lr", lambda _, step: 1e-3 if step < 7 else float("inf"))
    with pytest.raises(UserError, match="diverged at step 8"):
        metalearn.run(lifelike)
    (file,) = Path(lifelike["out"]).glob("*.partial/checkpoints/step-*/weights.safetensors")
    assert all(tensor.isfinite().all() for tensor in load_file(file).values())
    assert not list(Path(lifelike["out"]).glob("*/result.json"))
