"""The estimate of a rank's memory, against the tensors that real engines hold."""

import json

import pytest

from metalearn.config.experiment import load_experiment
from metalearn.engine.world import joined_world
from metalearn.runs.plan import Plan
from metalearn.runs.shapes import Encoder
from tests.held_tensors import held_and_estimated
from tests.helpers import base_settings
from tests.tiny import write_model

REPTILE = {"method": "reptile", "shot": 1, "queue": 3, "inner_steps": 1}
MAML = {"method": "maml", "shot": 1, "queries": 1, "queue": 1}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide enough that weights outweigh their padding, and with many tokens that no row has."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 1}
    write_model(folder, **sizes, vocab_size=5000, max_position_embeddings=140)
    return base_settings(folder, folder / "runs") | {"dropout": 0.1}


@pytest.mark.parametrize(
    ("train", "others", "most_too_high"),
    [
        ({"batch_size": 2, "ema_decay": 0.9}, {"precision": "bf16"}, 1.2),
        ({"batch_size": 4, "frozen_layers": 1}, {"memory.micro_batches": 2}, 1.2),
        (REPTILE | {"lora": True}, {}, 1.6),
        ({"batch_size": 64}, {}, 2.2),
        ({"batch_size": 64}, {"memory.recompute": True}, 2),
        (REPTILE, {"precision": "bf16"}, 1.2),
        (REPTILE | {"adam_state": "reset", "outer_momentum": 0}, {}, 1.2),
        ({"method": "protonet"}, {}, 2.2),
        (MAML | {"inner_steps": 3}, {}, 1.6),
        (MAML | {"method": "protomaml"}, {"precision": "bf16"}, 1.7),
    ],
)
def test_the_estimate_covers_what_a_step_holds(wide, monkeypatch, train, others, most_too_high):
    monkeypatch.setattr("metalearn.engine.plain._CHUNK", {"cpu": 2**13})
    settings = wide | others | {"train": {"tasks": ["nli-en"], "steps": 2} | train}
    with joined_world() as world:
        (between, peak), (kept, step) = held_and_estimated(settings, world)
    assert kept == pytest.approx(between, rel=0.1)
    assert 0.95 * peak <= step <= most_too_high * peak


def test_a_configuration_gives_the_shape_that_the_weights_have(wide):
    (planned,) = _planned(wide | {"finetune": {}})
    config = json.loads((planned.folder / "config.json").read_bytes())
    described, read = vars(Encoder.from_config(config)), vars(planned.encoder)
    assert described | {"tokenizer_bytes": 0} == read | {"tokenizer_bytes": 0}
    names = ["FacebookAI/xlm-roberta-large", "facebook/xlm-roberta-xl", "facebook/xlm-roberta-xxl"]
    assert [round(Encoder.assumed(name).parameters / 1e9, 1) for name in names] == [0.6, 3.5, 10.7]


def _planned(settings):
    experiment = load_experiment(settings)
    plan = Plan(experiment)
    plan.add(experiment, "test")
    return plan.models.values()
