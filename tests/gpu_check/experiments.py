"""Small experiments that cover every method and kind of task, and how to compare their runs."""

import signal
from contextlib import contextmanager
from pathlib import Path

lazy import torch
lazy from safetensors.torch import load_file

lazy from metalearn.engine.method import Method
lazy from metalearn.errors import Interrupted
lazy from tests.helpers import json_lines
lazy from tests.tiny import SAMPLE

# A large epsilon, or Adam would turn the rounding in a gradient that is truly zero into a step.
_COMMON = {"lr": 3e-3, "adam_epsilon": 1e-3, "warmup": 0, "weight_decay": 0.3, "steps": 3}
_NLI = _COMMON | {"tasks": ["nli-de", "nli-en"]}
_KINDS = _COMMON | {"tasks": ["drop-en", "nli-en", "qa-fa", "topics-en"], "reasoning_lr_factor": 1}
_EPISODE = {"shot": 2, "queries": 2}
_REPTILE = {"method": "reptile", "shot": 1, "inner_steps": 2, "queue": 3, "temperature": 99}
_RIDGE = _COMMON | {"method": "ridge", "tasks": ["nli-en", "topics-en"], "queue": 2, "shot": 3}
_SUPERVISED = {"batch_size": 6, "eval_every": 2}
STAGES = {
    "reptile": _KINDS | _REPTILE | {"ema_decay": 0.6},
    "nli": _NLI | _SUPERVISED,
    "protonet": _NLI | _EPISODE | {"method": "protonet", "predict": "prototypes"},
    "ridge": _RIDGE,
    "ridge-trained": _RIDGE | {"encoder": "trained"},
    "reptile-serial": _NLI | _REPTILE | {"update": "serial", "queue": 2},
    "maml": _COMMON | _EPISODE | {"method": "maml", "tasks": ["nli-en", "qa-fa"], "inner_lr": 0.05},
    "protomaml": _NLI | _EPISODE | {"method": "protomaml"},
    "dreca": _COMMON | _EPISODE | {"method": "protonet", "tasks": ["nli-en"], "dreca": True},
    "varied-episodes": _COMMON
    | {"method": "protonet", "tasks": _RIDGE["tasks"], "episodes": "varied", "embedding": "mean"},
    "classification": _COMMON | _SUPERVISED | {"tasks": ["topics-en"], "frozen_layers": 1},
    "distill": _COMMON | _SUPERVISED | {"method": "distill", "tasks": ["topics-en"]},
    "qa": _COMMON | _SUPERVISED | {"tasks": ["qa-fa"]},
    "drop": _KINDS | _SUPERVISED | {"tasks": ["drop-en"]},
    "drop-span": _COMMON | _SUPERVISED | {"tasks": ["drop-en"]},
}
TOLERANCES = {"fp32": 0.01, "bf16": 0.3, "fp16": 0.3}
"""How far an update may be from the one in fp32, as a share of its size."""


def experiment(machine, name, out, model_type="xlm-roberta", **changes):
    """The settings of a stage in `STAGES`, which is then scored."""
    train = STAGES[name]
    settings = machine.tiny(out, model_type) | {
        "train": train,
        "target": "nli-fa" if "nli-en" in train["tasks"] else train["tasks"][0],
        "kinds": {"drop": "drop-span"} if name == "drop-span" else {},
        "drop_max_length": 64,
        "max_rows": {"dev": 12, "test": 12},
    }
    if name == "distill":  # the untrained model teaches, by the labels' names
        files = {
            "train": "en.topics-train",
            "test": "en.topics-test",
            "unlabelled": "de.topics-test",
        }
        task = {split: str(SAMPLE / f"{file}.tsv") for split, file in files.items()}
        settings["tasks"] = {"topics-en": task | {"kind": "classification"}}
        settings["train"] = train | {"teacher": settings["model"]}
    return settings | changes


def untrained(settings):
    return settings | {"train": settings["train"] | {"steps": 0}, "out": f"{settings['out']}-0"}


def require_same_training(actual, expected, start, tolerance):
    """Compare the weights and losses in two stages' folders. Returns the error of the update."""
    ours, theirs, before = map(_all_weights, (actual, expected, start))
    error = float((ours - theirs).norm() / (theirs - before).norm())
    assert error <= tolerance, f"the update is off by {error:.1%}"
    torch.testing.assert_close(_losses(actual), _losses(expected), atol=0, rtol=tolerance)
    return float(f"{error:.2g}")


def _all_weights(stage):
    files = sorted(Path(stage, "model").glob("*.safetensors"))
    return torch.cat(
        [one.flatten() for file in files for _, one in sorted(load_file(file).items())]
    )


def _losses(stage):
    return [record["loss"] for record in json_lines(Path(stage, "metrics.jsonl"))]


@contextmanager
def stopped_after_two_steps():
    """The run within gets the signal that comes before a time limit, and must save and stop."""
    take_step = Method.take_step

    def signalling(method, step):
        if step == 1:
            signal.raise_signal(signal.SIGUSR2)
        return take_step(method, step)

    Method.take_step = signalling
    try:
        yield
    except Interrupted:
        return
    finally:
        Method.take_step = take_step
    raise AssertionError("the run did not stop")
