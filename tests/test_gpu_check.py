"""`make gpu-check`: its dry run on the pretend accelerator, and how it runs its checks."""

import math
import os
import subprocess
import sys
import time

import pytest

from metalearn.methods import METHODS
from tests.gpu_check.experiments import STAGES
from tests.gpu_check.runner import Check, Runner
lazy from tests.helpers import ROOT, json_lines

pytestmark = pytest.mark.xdist_group("gpu-check")


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    """The results, by check."""
    out = tmp_path_factory.mktemp("gpu-check")
    command = [sys.executable, "-m", "tests.gpu_check", "--dry-run", "--seconds=3600", "--out", out]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return {result["check"]: result for result in json_lines(out / "results.jsonl")}


def test_every_method_runs_on_the_pretend_accelerator(dry_run):
    assert {result["state"] for result in dry_run.values()} == {"passed"}
    assert dry_run["kernels"]["figures"]["device"] == "pretend"
    built_in = {name for name, place in METHODS.items() if place.startswith("metalearn.")}
    assert {stage.get("method", "supervised") for stage in STAGES.values()} == built_in


def test_it_catches_a_tensor_on_the_wrong_device(dry_run):
    assert "on the CPU" in dry_run["wrong-device"]["figures"]["message"]


@pytest.mark.parametrize("name", STAGES)
def test_a_step_waits_for_the_device_only_to_read_its_losses(dry_run, name):
    # The ridge head is solved on the CPU, so each episode takes its inputs there and back.
    most = {"ridge": 19, "ridge-trained": 29}.get(name, 1)
    for counts in dry_run[f"train-{name}"]["figures"].values():
        assert 1 <= counts["host_reads"] <= most < counts["operations"]


def test_a_step_through_graphs_is_a_few_launches(dry_run):
    steps_in_the_queue = 12
    assert dry_run["graphs-reptile"]["figures"]["operations"] < 15 * steps_in_the_queue


def behave(how, figures):
    figures["began"] = True
    if how == "raises":
        raise ValueError("a fault")
    if how == "crashes":
        os._exit(9)
    if how == "hangs":
        time.sleep(600)


def results_of(folder, behaviours, seconds=math.inf, longest=math.inf):
    checks = [Check(how, f"{__name__}:behave", (how,)) for how in behaviours]
    results = Runner(folder, 1, time.monotonic() + seconds, longest).run(checks)
    assert json_lines(folder / "results.jsonl") == results
    return results


def test_a_check_that_fails_stops_no_other(tmp_path):
    raised, crashed, passed = results_of(tmp_path, ["raises", "crashes", "passes"])
    assert (raised["why"], raised["figures"]) == ("ValueError: a fault", {"began": True})
    assert "Traceback" in (tmp_path / "logs/raises.log").read_text()
    assert (crashed["state"], crashed["why"]) == ("failed", "it ended with code 9")
    assert passed["state"] == "passed"


def test_a_check_that_hangs_is_ended_and_what_is_left_at_the_deadline_is_skipped(tmp_path):
    (hung,) = results_of(tmp_path, ["hangs"], longest=0)
    assert hung["state"] == "failed" and "still ran" in hung["why"]
    results = results_of(tmp_path, ["hangs", "passes"], seconds=0.3)
    assert [result["state"] for result in results] == ["skipped", "skipped"]
