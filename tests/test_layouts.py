"""Real gloo ranks and real DeepSpeed against one process."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import metalearn
from tests.held_tensors import sharded_cases
from tests.helpers import (
    AUXILIARY,
    OPTIMISER,
    ROOT,
    assert_same_weights,
    base_settings,
    json_lines,
    metrics,
    starts,
    weights,
    write_config,
)
from tests.tiny import SAMPLE
lazy from metalearn.methods.reptile import Reptile

pytestmark = pytest.mark.xdist_group("layouts")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
COMMON = OPTIMISER | {"tasks": AUXILIARY, "steps": 3, "weight_decay": 0.3, "clip": 2.0}
REPTILE = COMMON | {
    "method": "reptile",
    "shot": 2,
    "inner_steps": 2,
    "adam_state": "reset",
    "outer_momentum": 0,
}
RIDGE = COMMON | {"method": "ridge", "tasks": ["nli-en", "topics-en"], "queue": 4, "shot": 3}
EXPERIMENTS = {
    "supervised": {"train": COMMON | {"batch_size": 7, "eval_every": 1}},
    "fewer examples than ranks": {"train": COMMON | {"batch_size": 1}},
    "protonet": {
        "train": COMMON | {"method": "protonet", "shot": 1, "queries": 1, "predict": "prototypes"}
    },
    "smallest episode": {
        "train": COMMON
        | {"method": "protonet", "tasks": ["nli-en"], "shot": 1, "queries": 1, "way": 2}
    },
    "serial": {"train": REPTILE | {"update": "serial"}},
    "reptile": {"train": REPTILE, "finetune": OPTIMISER | {"steps": 2, "batch_size": 6}},
    "queue of 5": {
        "train": REPTILE
        | {
            "queue": 5,
            "adam_state": "keep",
            "outer_momentum": 0.5,
            "adam_beta1": 0.4,
            "ema_decay": 0.6,
        }
    },
    "queue of 1": {"train": REPTILE | {"queue": 1}},
    "with QA": {
        "train": REPTILE
        | {"tasks": ["nli-en", "qa-fa"], "shot": 1, "temperature": 9, "adam_state": "variance"}
    },
    "multi-task": {
        "train": COMMON | {"tasks": ["nli-en", "qa-fa"], "steps": 6},
        "max_rows": {"train": 40, "dev": 20},
    },
    "with DROP": {
        "train": REPTILE
        | {"tasks": ["drop-en", "nli-en", "qa-fa"], "shot": 1, "temperature": 9, "steps": 2},
        "drop_max_length": 64,
    },
    "two label sets": {
        "train": COMMON
        | {
            "method": "protonet",
            "tasks": ["nli-en", "topics-en"],
            "shot": 1,
            "queries": 1,
            "temperature": 9,
            "steps": 5,
        }
    },
    "ridge head": {"train": RIDGE},
    "ridge and encoder": {"train": RIDGE | {"encoder": "trained"}},
    "varied episodes": {
        "train": COMMON
        | {"method": "protonet", "tasks": RIDGE["tasks"], "episodes": "varied", "embedding": "mean"}
    },
    "small memory": {
        "train": REPTILE | {"steps": 2},
        "memory": {"micro_batches": 3, "recompute": True},
    },
    "frozen": {
        "train": COMMON
        | {
            "batch_size": 7,
            "eval_every": 1,
            "frozen_layers": 1,
            "layer_decay": 0.5,
            "ema_decay": 0.6,
        }
    },
    # The child has a lower rank, so it starts with part of its parent's adapter merged in.
    "LoRA": {
        "train": REPTILE | {"steps": 2, "queue": 2, "lora": {"rank": 3, "alpha": 5}},
        "finetune": OPTIMISER | {"steps": 2, "batch_size": 6, "lora": {"rank": 2, "alpha": 2}},
    },
    "LoRA, chosen on dev": {
        "train": COMMON | {"tasks": ["nli-en"], "eval_every": 1, "lora": {"rank": 3, "alpha": 5}}
    },
    "DReCa": {
        "train": COMMON | {"method": "protonet", "tasks": ["nli-en"], "shot": 2, "dreca": True}
    },
    "distill": {
        "tasks": {
            "mine": {
                "train": str(SAMPLE / "de.dev.tsv"),
                "unlabelled": str(SAMPLE / "fa.train.tsv"),
            }
        },
        "train": COMMON | {"tasks": ["nli-en"], "steps": 1},
        # All rows are kept: an untrained teacher's confidences differ only by rounding.
        "finetune": COMMON | {"method": "distill", "tasks": ["mine"], "batch_size": 5, "keep": 1},
    },
    "MAML": {
        "train": COMMON
        | {
            "method": "maml",
            "tasks": ["nli-en", "qa-fa"],
            "shot": 1,
            "queries": 1,
            "inner_lr": 0.05,
        }
    },
    "bf16": {
        "precision": "bf16",
        "kernels": "auto",
        "train": REPTILE | {"outer_schedule": "constant"},
    },
    "fp16": {"precision": "fp16", "train": REPTILE | {"outer_schedule": "constant"}},
    "bf16, tiny steps": {"precision": "bf16", "train": REPTILE | {"lr": 1e-6}},
}
EXTRAS = (
    "with QA",
    "with DROP",
    "multi-task",
    "small memory",
    "frozen",
    "LoRA",
    "DReCa",
    "distill",
    "MAML",
    "two label sets",
    "ridge head",
    "ridge and encoder",
    "varied episodes",
)
FP32 = [
    name
    for name, experiment in EXPERIMENTS.items()
    if "precision" not in experiment and name not in (*EXTRAS, "LoRA, chosen on dev")
]
BF16 = [name for name in EXPERIMENTS if name.startswith("bf16")]
# name, ranks, shards, ZeRO stage
FP32_CASES = [
    *((name, ranks, 1, 2) for name in FP32 for ranks in (2, 3, 4)),
    *((name, 4, 2, zero) for name in ("reptile", "queue of 5", "queue of 1") for zero in (1, 2, 3)),
    *(
        (name, 3, 3, zero)
        for name in ("supervised", "protonet", "serial", "reptile")
        for zero in (1, 3)
    ),
    *(("with QA", 4, 2, zero) for zero in (1, 2, 3)),
    *(("small memory", 4, 2, zero) for zero in (1, 2, 3)),
    *(("with DROP", 4, 2, zero) for zero in (2, 3)),
    *((name, 2, 1, zero) for name in ("multi-task", "frozen", "two label sets") for zero in (1, 3)),
    ("distill", 2, 1, 3),
    *(("LoRA", 2, 2, zero) for zero in (1, 3)),
    *((name, 3, 1, 2) for name in EXTRAS),
]
BF16_LAYOUTS = [(2, 1, 2), (4, 2, 1), (4, 2, 2), (4, 2, 3)]
BF16_CASES = [(name, *layout) for name in BF16 for layout in BF16_LAYOUTS]
FP16_CASES = [("fp16", 4, 2, 2), ("fp16", 4, 2, 3)]
RESUMED = ("frozen", "protonet", "queue of 5", "with QA", "LoRA, chosen on dev")


class Runs:
    """Runs all the cases of a world size together, when the first of them is asked for."""

    def __init__(self, model, folder):
        self.model, self.folder = model, folder

    def settings(self, name, out, shards=1, zero=2, **changes):
        layout = {"parallel": {"shards": shards, "zero": zero}, "max_rows": {"dev": 20}}
        if name in ("DReCa", "distill"):  # else every layout would reuse the first one's work
            layout["cache"] = str(self.folder / out / "cache")
        return base_settings(self.model, self.folder / out) | layout | EXPERIMENTS[name] | changes

    def alone(self, name, **changes):
        return metalearn.run(self.settings(name, "alone", memory={}, **changes))["stages"]

    def on_ranks(self, name, ranks, shards, zero):
        self.run_world(ranks)
        return self.published(name, f"{ranks}-{shards}-{zero}")

    def published(self, name, out):
        folders = [self.folder / out / stage["name"] for stage in self.alone(name)]
        return [
            json.loads((folder / "result.json").read_text()) | {"dir": folder} for folder in folders
        ]

    @functools.cache  # noqa: B019
    def run_world(self, ranks):
        cases = [case for case in FP32_CASES + BF16_CASES + FP16_CASES if case[1] == ranks]
        todo = [
            self.settings(name, f"{ranks}-{shards}-{zero}", shards, zero)
            for name, _, shards, zero in cases
        ]
        if ranks == 2:
            todo += [self.settings(name, "saved", checkpoint={"steps": 2}) for name in RESUMED]
            todo += sharded_cases(self.folder)
        if ranks == 4:
            todo += [
                self.settings(name, self.copy_of_checkpoints("resumed on 4"), 2, 3)
                for name in RESUMED
            ]
        plan = write_config(self.folder / f"{ranks}.json", todo)
        done = subprocess.run(
            [*TORCHRUN, f"--nproc-per-node={ranks}", "-m", "tests.many_runs", plan],
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr[-6000:]

    @functools.cache  # noqa: B019
    def copy_of_checkpoints(self, out):
        """Stage folders as two ranks left them after step 2."""
        self.run_world(2)
        for stage in (self.folder / "saved").glob("train-*"):
            partial = shutil.copytree(stage, self.folder / out / f"{stage.name}.partial")
            (partial / "result.json").unlink()
        return out


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    return Runs(tiny(), tmp_path_factory.mktemp("layouts"))


def assert_same_stage(actual, expected):
    assert_same_weights(weights(actual), weights(expected), 1e-5)
    assert actual["scores"] == expected["scores"]
    for ours, theirs in zip(metrics(actual), metrics(expected), strict=True):
        assert ours == pytest.approx(theirs, abs=2e-5)
    predictions = [
        json_lines(Path(stage["dir"], "predictions/nli-fa.test.jsonl"))
        for stage in (actual, expected)
    ]
    assert [record["row"] for record in predictions[0]] == list(range(1, 151))
    assert [record["prediction"] for record in predictions[0]] == [
        record["prediction"] for record in predictions[1]
    ]


@pytest.mark.parametrize(("name", "ranks", "shards", "zero"), FP32_CASES)
def test_layout_gives_what_one_process_gives(runs, name, ranks, shards, zero):
    stages = runs.on_ranks(name, ranks, shards, zero)
    for actual, expected in zip(stages, runs.alone(name), strict=True):
        assert_same_stage(actual, expected)
    (start,) = starts(stages[0])
    dealt = stages[0]["method"] in ("reptile", "maml", "ridge") and name != "serial"
    assert (start["groups"], start["shards"]) == (
        (ranks // shards, shards) if dealt else (1, ranks)
    )
    assert start["engine"] == ("PlainEngine" if start["shards"] == 1 else "ZeroEngine")


def relative_error_of_update(runs, name, stage):
    """How far the stage's change in weights is from fp32's, as a share of that change."""
    start = weights(runs.alone(name, train=COMMON | {"steps": 0})[0])
    exact, actual = weights(runs.alone(name, precision="fp32")[0]), weights(stage)
    error, change = (
        torch.cat([(other[key] - exact[key]).flatten() for key in exact])
        for other in (actual, start)
    )
    return float(error.norm() / change.norm())


BF16_TOLERANCE = 0.2


@pytest.mark.parametrize(
    ("name", "ranks", "shards", "zero"), [*BF16_CASES, *((name, 1, 1, 2) for name in BF16)]
)
def test_bf16_follows_fp32(runs, name, ranks, shards, zero):
    """The steps are far below bf16's resolution, so only fp32 master weights can take them."""
    (stage,) = runs.alone(name) if ranks == 1 else runs.on_ranks(name, ranks, shards, zero)
    assert starts(stage)[0]["precision"] == "bfloat16"
    assert relative_error_of_update(runs, name, stage) < BF16_TOLERANCE


@pytest.mark.parametrize(("name", "ranks", "shards", "zero"), FP16_CASES)
def test_fp16_under_zero_follows_fp32(runs, name, ranks, shards, zero):
    (stage,) = runs.on_ranks(name, ranks, shards, zero)
    assert {(one["loss_scale"], one["overflow"]) for one in metrics(stage)} == {(1024, 0)}
    assert relative_error_of_update(runs, name, stage) < BF16_TOLERANCE / 4


@pytest.mark.parametrize("missed", ["master weights", "working weights"])
def test_the_bf16_check_catches_a_reset_that_misses_one_copy(runs, monkeypatch, missed):
    sound = Reptile._return_to_theta

    def faulty(reptile, learner, weight):
        copies = reptile.engine.weights if missed == "master weights" else reptile.engine._working
        before = [flat.clone() for flat in copies]
        sound(reptile, learner, weight)
        torch.foreach.copy_(copies, before)

    with monkeypatch.context() as patch:
        patch.setattr(Reptile, "_return_to_theta", faulty)
        (stage,) = metalearn.run(runs.settings("bf16", missed))["stages"]
    assert relative_error_of_update(runs, "bf16", stage) > BF16_TOLERANCE


def test_each_rank_saves_only_its_shard(runs):
    runs.run_world(2)
    (stage,) = runs.published("protonet", "saved")
    (checkpoint,) = (stage["dir"] / "checkpoints").glob("step-*")
    files = [load_file(checkpoint / f"weights.{shard}-of-2.safetensors") for shard in (1, 2)]
    first, second = (sum(map(len, file.values())) for file in files)
    assert first == pytest.approx(second, rel=0.05)
    assert first + second <= sum(weight.numel() for weight in weights(stage).values())


@pytest.mark.parametrize("name", RESUMED)
@pytest.mark.parametrize("ranks", [1, 4])
def test_a_checkpoint_from_two_ranks_resumes_on(runs, name, ranks):
    out = runs.copy_of_checkpoints(f"resumed on {ranks}")
    if ranks == 1:
        metalearn.run(runs.settings(name, out))
    else:
        runs.run_world(4)
    (stage,) = runs.published(name, out)
    assert [(start["step"], start["groups"] * start["shards"]) for start in starts(stage)] == [
        (0, 2),
        (2, ranks),
    ]
    assert_same_stage(stage, runs.alone(name)[0])


def test_zero_does_not_pass_over_a_gradient_that_is_not_finite(base, tmp_path):
    """The loss stays finite, and DeepSpeed would skip the step in silence."""
    script = tmp_path / "overflow.py"
    script.write_text(
        "import metalearn, pytest\n"
        "from metalearn.engine.zero import ZeroEngine\n"
        "step = ZeroEngine.step\n"
        "ZeroEngine.step = lambda engine, loss, *rest: step(engine, loss * float('inf'), *rest)\n"
        "with pytest.raises(metalearn.UserError, match='diverged at step 1'):\n"
        f"    metalearn.run({base | {'finetune': {'steps': 1}}})\n"
    )
    done = subprocess.run([*TORCHRUN, "--nproc-per-node=2", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_leaving_a_world_ends_its_threads(tmp_path):
    """A gloo thread that outlives the world can abort the process as Python exits."""
    script = tmp_path / "leave.py"
    script.write_text(
        "import pathlib\n"
        "from metalearn.engine.world import joined_world\n"
        "def gloo(): return [p for p in pathlib.Path('/proc/self/task').glob('*/comm') "
        "if 'runloop' in p.read_text()]\n"
        "with joined_world() as world:\n"
        "    world.subgroup([[0], [1]])\n"
        "    world.barrier()\n"
        "    assert gloo()\n"
        "assert not gloo()\n"
    )
    done = subprocess.run([*TORCHRUN, "--nproc-per-node=2", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("zero", [1, 2, 3])
def test_the_memory_estimate_covers_what_a_shard_holds(runs, zero):
    runs.run_world(2)
    (between, peak), (kept, step) = json.loads((runs.folder / f"held{zero}").read_text())
    assert kept == pytest.approx(between, rel=0.1)
    assert 0.95 * peak <= step <= 1.2 * peak
