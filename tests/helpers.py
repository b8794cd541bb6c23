import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, str(ROOT / "launch.py")]
AUXILIARY = ["nli-de", "nli-en", "nli-es", "nli-fr"]
# With torch's 1e-8, Adam would turn the rounding noise in a gradient that is truly zero into a full
# step.
OPTIMISER = {"lr": 3e-3, "adam_epsilon": 1e-3, "warmup": 0}


def base_settings(model, out):
    return {
        "model": str(model),
        "out": str(out),
        "sources": "demo",
        "target": "nli-fa",
        "precision": "fp32",
        "dropout": 0.0,
    }


def write_config(path, settings):
    path.write_text(json.dumps(settings), encoding="utf-8")
    return path


def cli(*arguments, check=True, prefix=(), **options):
    done = subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def weights(stage):
    """Those of the whole model or, for a LoRA stage, of its adapter and head."""
    (path,) = Path(stage["dir"], "model").glob("*model.safetensors")
    return load_file(path)


def metrics(stage):
    """The logged steps, without their timings."""
    return [
        {**record, "seconds": None} for record in json_lines(Path(stage["dir"], "metrics.jsonl"))
    ]


def starts(stage):
    return json.loads(Path(stage["dir"], "provenance.json").read_text(encoding="utf-8"))["starts"]


def assert_same_weights(actual, expected, tolerance=0.0):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_identical(actual, expected):
    assert_same_weights(weights(actual), weights(expected))
    assert metrics(actual) == metrics(expected)
    assert (actual["scores"], actual["best_step"]) == (expected["scores"], expected["best_step"])


def wait_for(condition, seconds=180, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def offline_run(folder):
    """The summary and history of an offline W&B run, read back by the W&B client."""
    (run,) = Path(folder, "wandb").glob("offline-run-*")

    def read(*arguments):
        command = [sys.executable, "-m", "wandb", "leet", *arguments, run]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    return read("summary"), read("history", "--keys=*", "--limit=1000")["rows"]


def wait_for_a_step(out, after=0):
    def logged():
        files = Path(out).glob("*.partial/metrics.jsonl")
        return any(len(path.read_bytes().splitlines()) > after for path in files)

    wait_for(logged)
