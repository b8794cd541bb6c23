"""Checks of one process on the device, mostly against the same work on the CPU."""

import math
import platform
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from transformers import AutoConfig, XLMRobertaConfig

import metalearn
from metalearn.engine.learner import Learner
from metalearn.engine.method import Method
from metalearn.engine.world import World, resolve_precision
from metalearn.evaluation.adapt import ADAPTATIONS
from metalearn.model.kernels import has_flash_attention
from metalearn.model.kernels.choice import choose_kernels
from metalearn.model.kernels.families import has_position_bias
from tests import pretend
from tests.gpu_check.experiments import (
    TOLERANCES,
    experiment,
    require_same_training,
    stopped_after_two_steps,
    untrained,
)
from tests.helpers import ROOT, json_lines, metrics, starts
from tests.tiny import OWN_SIZES, SAMPLE


def stage_of(settings):
    (stage,) = metalearn.run(settings)["stages"]
    return stage


def _precisions(device):
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    return ["fp32", "bf16", "fp16"] if has_bf16 else ["fp32", "fp16"]


def fastest_kernels(device, dtype):
    return "graphs" if has_flash_attention(device, dtype) else "packed"


def kernels(machine, figures):
    """`kernels=auto` takes the fastest that the card has, at the widths of the usual encoders."""
    with machine.on_device(checking_kernels=True) as device:
        world = World(device)
        figures |= {
            "device": world.device_name if device.type == "cuda" else device.type,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        }
        for width in (64,) if machine.dry_run else (384, 768, 1024):
            config = XLMRobertaConfig(
                hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width
            )
            for precision in _precisions(device):
                dtype, began = resolve_precision(precision, world), time.perf_counter()
                chosen = choose_kernels("auto", config, device, dtype, bool, can_capture=True)
                figures[f"{width} {precision}"] = f"{chosen}, {time.perf_counter() - began:.1f} s"
                assert chosen == fastest_kernels(device, dtype), f"it fell back to {chosen}"
        dtype, width = resolve_precision("auto", world), 64 if machine.dry_run else 768
        sizes = {"hidden_size": width, "num_attention_heads": 4, "intermediate_size": width}
        for name in ("modernbert", "qwen2", "gpt2", "deberta-v2", "mpnet"):
            own = OWN_SIZES.get(name, {}) | {"pooler_hidden_size": width, "pad_token_id": 1}
            config = AutoConfig.for_model(name, **sizes | own)
            figures[name] = choose_kernels("auto", config, device, dtype, bool, can_capture=True)
            fastest = "packed" if has_position_bias(config) else fastest_kernels(device, dtype)
            assert figures[name] == fastest, f"{name} fell back to {figures[name]}"


def wrong_device(machine, figures):
    """A planted fault is noticed, so the other checks do run on a device that would notice one."""
    with machine.on_device(), patch.object(Learner, "on_device", staticmethod(torch.from_numpy)):
        try:
            metalearn.run(experiment(machine, "nli", "wrong-device"))
        except RuntimeError as error:
            figures["message"] = str(error)
    assert "same device" in figures.get("message", ""), "labels on the host went unnoticed"


def defaults(machine, precision, figures):
    """Reptile and fine-tuning at full size, as a first user would run them."""
    steps = 1 if machine.dry_run else 10
    settings = machine.full_size(f"defaults-{precision}") | {
        "extends": "bench",
        "target": "nli-fa",
        "precision": precision,
        "train": {"method": "reptile", "steps": steps},
        "finetune": {"steps": steps},
        "max_rows": {"dev": 200, "test": 200},
    }
    with machine.on_device() as device:
        for stage in metalearn.run(settings)["stages"]:
            (start,), loss = starts(stage), metrics(stage)[-1]["loss"]
            figures[stage["method"]] = [start["precision"], start["kernels"], round(loss, 3)]
            assert start["kernels"] == fastest_kernels(device, getattr(torch, start["precision"]))
            assert loss < 2 * math.log(3), "the labels are random, so the loss should be near ln 3"


def training(machine, name, model_type, figures):
    """A stage trains as on the CPU in each precision, scores the same, and predicts."""

    def settings(where, **changes):
        out = f"{name}-{model_type}-{where}"
        # With one cache, the device would take DReCa's clusters from the CPU.
        cache = {"cache": str(machine.scratch / out)} if name == "dreca" else {}
        return experiment(machine, name, out, model_type, **cache, **changes)

    with machine.on_cpu():
        start, expected = stage_of(untrained(settings("cpu"))), stage_of(settings("cpu"))
    with machine.on_device() as device:
        for precision in _precisions(device):
            if machine.dry_run and precision == "fp16" and name not in ("nli", "maml"):
                continue  # other stages would only repeat their loss scaling
            with counting_a_step(device) as found:
                stage = stage_of(settings(precision, precision=precision))
            figures[precision] = found
            if name != "dreca" or precision == "fp32":  # rounding moves pairs between clusters
                folders = (one["dir"] for one in (stage, expected, start))
                found["error"] = require_same_training(*folders, TOLERANCES[precision])
            assert precision != "fp32" or stage["scores"] == expected["scores"]
    if file := _FILES_TO_PREDICT.get(name):
        _require_same_predictions(
            machine,
            lambda precision: metalearn.Predictor(expected["dir"], precision).predict(
                SAMPLE / file
            ),
        )


@contextmanager
def counting_a_step(device):
    """Gives the counts of the last step. On a GPU, capturing a new graph adds to the host reads."""
    found, take_step = {}, Method.take_step

    def on_pretend(method, step):
        pretend.counts.reset()
        totals = take_step(method, step)
        found.update(vars(pretend.counts))
        return totals

    def on_gpu(method, step):
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as warned:
            totals = take_step(method, step)
        torch.cuda.set_sync_debug_mode("default")
        found["host_reads"] = sum("synchronizing" in str(one.message) for one in warned)
        return totals

    with patch.object(Method, "take_step", on_gpu if device.type == "cuda" else on_pretend):
        yield found


_FILES_TO_PREDICT = {
    "nli": "fa.dev.tsv",
    "classification": "en.topics-test.tsv",
    "qa": "fa.qa-dev.jsonl",
    "drop": "en.drop-dev.json",
}


def _require_same_predictions(machine, predict):
    """`predict` takes a precision. Rounding changes some of a random model's answers."""
    with machine.on_cpu():
        expected = list(predict("fp32"))
    with machine.on_device() as device:
        shares = {one: _agreement(predict(one), expected) for one in _precisions(device)}
    assert shares["fp32"] >= 0.97 and min(shares.values()) >= 0.7, (
        f"the shares that agree: {shares}"
    )
    return shares


def _agreement(actual, expected):
    same = [a["prediction"] == b["prediction"] for a, b in zip(actual, expected, strict=True)]
    return round(sum(same) / len(same), 3)


def adapting(machine, figures):
    """Every way to adapt to a few rows predicts as on the CPU."""

    def predict(precision):
        out = f"adapting-{len(runs)}"
        asked = {"tasks": ["topics-de"], "shots": [0, 3], "draws": 1, "adapt": list(ADAPTATIONS)}
        asked |= {"unlabelled": True, "finetune": {"steps": 2}}
        changes = {"target": None, "evaluate": asked, "precision": precision}
        runs.append(metalearn.run(machine.tiny(out) | changes)["evaluations"])
        assert {one["adapt"] for one in runs[-1]} >= set(ADAPTATIONS)
        return [row for one in runs[-1] for row in json_lines(Path(one["dir"], "test.jsonl"))]

    runs = []
    figures |= _require_same_predictions(machine, predict)


def fitting(machine, figures):
    """`fit` by each route, and prediction from a few rows or from names alone."""
    model = machine.tiny("fit")["model"]
    train, test = (SAMPLE / f"sw.topics-{split}.tsv" for split in ("train", "test"))

    def predict(precision):
        folder = machine.scratch / "fitted"
        metalearn.fit(train, output=folder, unlabelled=test, model=model, precision=precision)
        encoder = metalearn.Predictor(model, precision)
        yield from metalearn.Predictor(folder, precision).predict(test)
        yield from encoder.with_support(train).predict(test)
        yield from encoder.predict(test, labels=["sport", "weather", "food"])

    figures |= _require_same_predictions(machine, predict)
    with machine.on_device(), patch("metalearn.fitting.finetune._FEWEST_STEPS", 1):
        tuned = metalearn.fit(train, model=model, adapt="finetune")
        assert len(list(tuned.predict(test))) == 80


def resuming(machine, name, figures):
    """With dropout and the default precision, a stage that was stopped ends as one that was not."""
    whole, parts = (
        experiment(machine, name, f"resuming-{name}-{out}", precision="auto", dropout=0.1)
        for out in ("whole", "parts")
    )
    with machine.on_device():
        with stopped_after_two_steps():
            metalearn.run(parts)
        stages = [stage_of(one) for one in (parts, whole, untrained(whole))]
    assert [start["step"] for start in starts(stages[0])] == [0, 2]
    figures["error"] = require_same_training(*(one["dir"] for one in stages), 0.05)


def running_out_of_memory(machine, figures):
    """A batch that does not fit gives advice, and no traceback."""
    settings = machine.full_size("out-of-memory") | {
        "extends": "bench",
        "train": {"steps": 1, "batch_size": 256 if machine.dry_run else 1024},
        "memory": {"recompute": False},
        "max_rows": {"dev": 20},
    }
    with machine.on_device() as device:
        if machine.dry_run:
            pretend.largest_tensor = 300_000
        else:  # a limit of torch's allocator, for this process alone
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(5 * 2**30 / total)
        try:
            metalearn.run(settings)
        except metalearn.UserError as error:
            figures["message"] = str(error)
    assert "memory." in figures.get("message", ""), "no setting was advised"


def kernel_tests(machine, selection, figures):
    """The tests of the kernels, some of which need a GPU. A dry run only finds them."""
    options = ["--collect-only"] if machine.dry_run else []
    files = [str(ROOT / f"tests/test_{name}.py") for name in ("graphed_steps", "kernels")]
    code = pytest.main([*files, "-q", "-k", selection, *options])
    assert code == pytest.ExitCode.OK, f"pytest ended with code {code}"
