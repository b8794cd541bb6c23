"""Whole steps as CUDA graphs. With no GPU, pretend graphs stand in."""

from contextlib import nullcontext

import pytest
import torch

import metalearn
from metalearn.engine.graphed_steps import GraphedSteps
from metalearn.engine.learner import Learner
from metalearn.methods.protonet import ProtoNet
from metalearn.model.kernels import recorder
from tests.helpers import AUXILIARY, OPTIMISER, weights
from tests.pretend_graphs import pretending
from tests.test_kernels import GPU, exact_attention, method_of  # noqa: F401
from tests.tiny import SAMPLE

COMMON = OPTIMISER | {"tasks": AUXILIARY, "steps": 5, "weight_decay": 0.5, "clip": 0.5}
REPTILE = COMMON | {"method": "reptile", "shot": 1, "steps": 2, "queue": 3, "temperature": 99}
PROTONET = COMMON | {"method": "protonet", "tasks": ["nli-en"], "shot": 1, "queries": 1, "way": 2}
STAGES = {
    "three heads": REPTILE | {"tasks": ["nli-en", "topics-en", "qa-fa"], "queue": 5},
    "LoRA": REPTILE | {"lora": {"rank": 2}, "adam_state": "reset"},
    "protonet": PROTONET,
    "supervised, unclipped": COMMON | {"batch_size": 2, "clip": 0},
}


@pytest.fixture
def train(base, tiny, method_of, exact_attention):  # noqa: F811
    """Gives a stage's weights and what its steps log, and then its learner."""

    def trained(stage, kernels, **changes):
        settings = {"model": str(tiny(topics=True)), "train": stage, "kernels": kernels}
        method = method_of(base | settings | changes)
        records = [method.take_step(step) for step in range(method.steps)]
        return (method.engine.weights, records), method.learner

    with nullcontext() if GPU else pretending():
        yield trained


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def test_soft_labels_are_replayed_too(base, train, monkeypatch, tmp_path):
    replayed, step = set(), GraphedSteps.step

    def recording_step(steps, inputs, lr):
        assert step(steps, inputs, lr)
        replayed.add(inputs.batch.targets.ndim)
        return True

    monkeypatch.setattr(GraphedSteps, "step", recording_step)
    files = {"train": str(SAMPLE / "en.dev.tsv"), "unlabelled": str(SAMPLE / "de.dev.tsv")}
    (start,) = metalearn.run(base | {"train": COMMON | {"steps": 0}, "kernels": "packed"})["stages"]
    stage = COMMON | {"method": "distill", "tasks": ["mine"], "batch_size": 2, "steps": 8}
    settings = base | {"model": start["dir"], "tasks": {"mine": files}, "train": stage}
    packed, graphs = (
        metalearn.run(settings | {"kernels": one, "out": str(tmp_path / one)})["stages"][0]
        for one in ("packed", "graphs")
    )
    assert replayed == {1, 2}  # batches of labelled rows alone, and with soft labels
    assert_same(weights(graphs), weights(packed))


@pytest.mark.parametrize("name", STAGES)
def test_replayed_steps_change_nothing(train, monkeypatch, name):
    expected, _ = train(STAGES[name], "packed")
    heads, forward = set(), Learner.forward

    def recording_forward(learner, examples, *position):
        heads.add(learner.kind_of(examples[0]).head_name)
        return forward(learner, examples, *position)

    monkeypatch.setattr(Learner, "forward", recording_forward)
    actual, learner = train(STAGES[name], "graphs")
    assert_same(actual, expected)
    assert heads == ({"span"} if name == "three heads" else set())
    assert 0 < len(learner._graphed_steps._graphs) < 5, "some graph must serve several batches"


def test_a_step_drops_out_as_it_does_with_no_room_for_graphs(train, monkeypatch):
    actual, _ = train(PROTONET, "graphs", dropout=0.3)
    monkeypatch.setattr(recorder.Recorder, "has_room", lambda _: False)
    expected, learner = train(PROTONET, "graphs", dropout=0.3)
    assert_same(actual, expected)
    assert not learner._graphed_steps._graphs


def loss_that_changes(method, *arguments, loss=ProtoNet.loss):
    method.calls = getattr(method, "calls", 0) + 1
    return loss(method, *arguments) * (2 if method.calls == 2 else 1)  # the second is captured


def loss_that_waits(method, *arguments, loss=ProtoNet.loss):
    arguments[-1].item()
    return loss(method, *arguments)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        pytest.param(loss_that_changes, "another loss or gradient", id="wrong"),
        pytest.param(loss_that_waits, "captur", id="cannot_be_captured"),
    ],
)
def test_a_graph_that_fails_is_given_up_and_leaves_no_trace(
    train, monkeypatch, caplog, loss, reason
):
    expected, _ = train(PROTONET, "packed")
    monkeypatch.setattr(ProtoNet, "loss", loss)
    actual, _ = train(PROTONET, "graphs")
    assert_same(actual, expected)
    assert caplog.text.count("will hold only the encoder") == 1 and reason in caplog.text
