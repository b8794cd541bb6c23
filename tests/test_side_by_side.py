"""LoRA tasks and draws that share the frozen encoder's products end as they do one by one."""

import pytest
import torch

import metalearn
from metalearn.config.experiment import load_experiment
from metalearn.engine import side_by_side
from metalearn.engine.learner import Learner
from metalearn.engine.world import World
from metalearn.model.kernels.joint import JointEncoder
from metalearn.runs.prepare import Preparer
from metalearn.tasks.classification import Classification
from metalearn.training.assemble import assemble
from metalearn.training.recipe import recipes
from tests.helpers import AUXILIARY, OPTIMISER, json_lines

LORA = OPTIMISER | {"lora": {"rank": 2}, "lr": 3e-2, "weight_decay": 0.1, "clip": 0.5}
REPTILE = LORA | {"method": "reptile", "tasks": AUXILIARY, "shot": 1, "steps": 2, "inner_steps": 2}


@pytest.fixture
def joint_passes(monkeypatch):
    """Whether each task of each joint pass asked for its first tokens alone."""
    seen, call = [], JointEncoder.__call__

    def recording(encoder, tasks, varlen):
        seen.append([one.first_only for one in tasks])
        return call(encoder, tasks, varlen)

    monkeypatch.setattr(JointEncoder, "__call__", recording)
    return seen


def trained(settings):
    """The first stage's starting and final trained weights, and what it logged."""
    experiment = load_experiment(settings)
    stage = Preparer(experiment).stage(recipes(experiment, "test")[0])
    with assemble(stage, experiment.runtime(), World(torch.device("cpu"), alone=True)) as training:
        method = training.method
        start = torch.cat(method.engine.weights)
        logs = [method.take_step(step) for step in range(method.steps)]
        return torch.cat(method.engine.weights) - start, logs


def assert_as_one_by_one(settings, monkeypatch, joint_passes, tolerance=1e-4):
    change, logs = trained(settings)
    passes = list(joint_passes)
    monkeypatch.setattr(Learner, "can_run_side_by_side", False)
    expected_change, expected_logs = trained(settings)
    assert passes and joint_passes == passes
    assert (change - expected_change).norm() < tolerance * expected_change.norm()
    assert logs == [pytest.approx(log, rel=tolerance) for log in expected_logs]


@pytest.mark.parametrize(
    "changes",
    [
        {"adam_state": "reset"},
        {"adam_state": "keep", "frozen_layers": 1, "ema_decay": 0.5},
        {"adam_state": "reset", "queue": 11},
    ],
    ids=["reset", "kept", "more tasks than twins"],
)
def test_reptile_with_dropout(base, monkeypatch, joint_passes, changes):
    settings = base | {"dropout": 0.2, "train": REPTILE | changes}
    assert_as_one_by_one(settings, monkeypatch, joint_passes)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "deberta-v2", "gpt2"])
def test_tasks_of_different_kinds_share_a_pass(base, tiny, monkeypatch, joint_passes, model_type):
    train = REPTILE | {"tasks": ["drop-en", "nli-en", "qa-fa"], "temperature": 9}
    settings = base | {"model": str(tiny(model_type)), "dropout": 0.2, "train": train}
    settings["drop_max_length"] = 64
    assert_as_one_by_one(settings, monkeypatch, joint_passes)
    assert model_type == "gpt2" or {True, False} in map(set, joint_passes)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits(base, monkeypatch, joint_passes, precision):
    settings = base | {"precision": precision, "dropout": 0.2, "train": REPTILE}
    assert_as_one_by_one(settings, monkeypatch, joint_passes, tolerance=0.1)


def test_batches_that_need_recomputation_run_alone(base, joint_passes):
    trained(base | {"train": REPTILE, "memory": {"recompute": True}})
    assert not joint_passes


def test_groups_end_where_products_run_at_full_rate():
    tokens = dict(zip("abcdef", [600, 400, 100, 2000, 10, 10], strict=True))
    groups = side_by_side.worth_sharing(tokens, torch.device("cpu"), most_tasks=8)
    assert list(map("".join, groups)) == ["ab", "c", "d", "ef"]


def test_the_draws_of_an_evaluation(base, tmp_path, monkeypatch, joint_passes):
    """Each draw has its own seed and vocabulary, and with `epochs` its own number of steps."""
    finetune = LORA | {"steps": None, "epochs": 3, "min_steps": 0, "batch_size": 4}
    evaluate = {"tasks": ["nli-fa"], "shots": [1, 2], "draws": 2, "adapt": "finetune"}
    settings = base | {"target": None, "dropout": 0.2, "max_rows": {"dev": 20, "test": 20}}
    settings["evaluate"] = evaluate | {"finetune": finetune}
    outputs = []
    decode = Classification.decode

    def recording(kind, logits, store):
        outputs.append(torch.tensor(logits))
        return decode(kind, logits, store)

    monkeypatch.setattr(Classification, "decode", recording)
    together = metalearn.run(settings)["evaluations"]
    assert sorted(set(map(len, joint_passes))) == [2, 4]
    monkeypatch.setattr(Learner, "can_run_side_by_side", False)
    alone = metalearn.run(settings | {"out": str(tmp_path / "alone")})["evaluations"]
    half = len(outputs) // 2
    torch.testing.assert_close(outputs[:half], outputs[half:], atol=1e-4, rtol=0)
    assert not torch.allclose(outputs[0], outputs[2], atol=1e-2)
    for ours, theirs in zip(together, alone, strict=True):
        assert json_lines(f"{ours['dir']}/test.jsonl") == json_lines(f"{theirs['dir']}/test.jsonl")
