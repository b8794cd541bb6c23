"""What is said when memory runs out. The CPU allocator's failures are real ones."""

import re
from pathlib import Path

import pytest
import torch

import metalearn
from metalearn.config.experiment import load_experiment
from metalearn.config.overrides import parse_overrides
from metalearn.engine.learner import Learner
from metalearn.model.backbone import Backbone
from metalearn.out_of_memory import OutOfMemory, explaining_memory
from metalearn.runs import remedies
from metalearn.runs.memory import Device, stage_memory
from metalearn.runs.prepare import Preparer
from metalearn.runs.shapes import Encoder
from metalearn.training.recipe import recipes

TEXTS, LABELS = ["the cat sleeps", "a dog runs", "the cat runs", "a dog sleeps"], list("abab")
LARGE = Encoder(559_000_000, 391, 24, 1024, tokens=250_002, table=256_002_048, matrix_sides=442_368)
XL = Encoder(3_480_000_000, 583, 36, 2560, 250_880, table=642_252_800, matrix_sides=1_658_880)


def on_the_host(*_, **__):
    torch.empty(2**50)


def on_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB.\nSee more")


def message_of(work):
    with pytest.raises(OutOfMemory) as raised:
        work()
    (line,) = str(raised.value).splitlines()
    return line


def settings_in(text):
    return re.findall(r"\b[a-z_.]+=\w+", text)


@pytest.mark.parametrize(
    ("error", "memory"),
    [
        (MemoryError(), "host"),
        (RuntimeError("unable to mmap 9 bytes from file <x>: Cannot allocate memory (12)"), "host"),
        (RuntimeError("CUDA error: out of memory"), "GPU"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "GPU"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), None),
        (OSError(28, "No space left on device"), None),
    ],
)
def test_which_errors_count(error, memory):
    with pytest.raises(OutOfMemory if memory else type(error)) as raised, explaining_memory("it"):
        raise error
    assert str(raised.value) == (f"it ran out of {memory} memory" if memory else str(error))


@pytest.mark.parametrize(
    ("method", "named", "not_named"),
    [
        ({"batch_size": 256}, "memory.micro_batches=2", "shot"),
        ({"method": "reptile", "shot": 4}, "train.adam_state=reset", "batch_size"),
        ({"method": "protonet"}, "memory.recompute=true", "micro_batches"),
        ({"method": "maml"}, "train.order=first", "memory."),
    ],
)
def test_training_names_valid_settings_of_its_method(base, monkeypatch, method, named, not_named):
    experiment = base | {"train": {"tasks": ["nli-en"]} | method}
    monkeypatch.setattr(Learner, "forward", on_the_host)
    monkeypatch.setattr(Encoder, "read", lambda _: Encoder(4000, 9, 12, 18, 9, 162, 3000))
    message = message_of(lambda: metalearn.run(experiment))
    assert re.match(r"train-\S+ ran out of host memory. Try, in order: \(1\)", message)
    assert named in message and not_named not in message.partition("Try")[2]
    load_experiment(experiment, parse_overrides(settings_in(message)))


@pytest.mark.parametrize(
    ("encoder", "gigabytes", "method", "first"),
    [
        (LARGE, 16, {"batch_size": 4096}, "memory.micro_batches="),
        (XL, 40, {}, "parallel.ranks="),
        (XL, 80, {"method": "reptile"}, "parallel.ranks="),
        (XL, 40, {"method": "maml"}, "a GPU with more than this one's 40.0 GB"),
    ],
)
def test_what_is_offered_fits_the_gpu(base, monkeypatch, encoder, gigabytes, method, first):
    monkeypatch.setattr(Encoder, "read", lambda _: encoder)
    settings = base | {"precision": "auto", "train": {"tasks": ["nli-en"]} | method}
    experiment, device = load_experiment(settings), Device(gigabytes * 1e9)
    stage = Preparer(experiment).stage(recipes(experiment, "test")[0])
    assert not stage_memory(stage, experiment, device).fits(device.bytes)
    offered = remedies.training_remedies(stage, experiment, remedies.Room(device), on_gpu=True)
    assert first in offered[0]
    for remedy in offered[:-2]:
        changed = load_experiment(settings, parse_overrides(settings_in(remedy)))
        assert stage_memory(stage, changed, device).fits(device.bytes)
    shared = remedies.training_remedies(stage, experiment, remedies.Room(device, 9e9), on_gpu=True)
    assert "other programs hold 9.0 GB" in shared[0]


def test_scoring_evaluating_predicting_and_fitting(base, monkeypatch):
    experiment = base | {"finetune": {"steps": 0}, "max_rows": {"dev": 9, "test": 9}}
    (stage,) = metalearn.run(experiment)["stages"]
    predictor = metalearn.Predictor(stage["dir"])

    monkeypatch.setattr(Learner, "forward", on_a_gpu)
    evaluate = {"evaluate": {"shots": [1], "draws": 1, "adapt": "finetune"}}
    message = message_of(lambda: metalearn.run(experiment | evaluate))
    assert message.startswith(f"evaluating {stage['name']} ran out of GPU memory")
    assert "(1) memory.recompute=true memory.micro_batches=4" in message
    with pytest.raises(metalearn.UserError, match=r"^fine-tuning ran out.*--adapt ridge") as raised:
        metalearn.fit(TEXTS * 5, LABELS * 5, model=base["model"], adapt="finetune")
    assert "memory." not in str(raised.value).partition("Try")[2]  # fit does not take those

    for name in ("last_states", "all_states"):
        monkeypatch.setattr(Backbone, name, on_a_gpu)
    message = message_of(lambda: metalearn.run(experiment | {"score": ["nli-de"]}))
    assert "precision=bf16 or max_length=64" in message and "micro_batches" not in message
    message = message_of(lambda: list(predictor.predict([("a cat", "a dog")])))
    assert message.startswith(f"running {Path(stage['dir'])}") and "precision=auto" in message
    message = message_of(lambda: metalearn.fit(TEXTS, LABELS, model=base["model"], max_length=32))
    assert message.startswith("fit ran out of GPU memory") and "max_length=16" in message
