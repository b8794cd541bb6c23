"""Loss, gradients and updated weights against the plain reference."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import metalearn
from metalearn.engine import chunks
from metalearn.methods.reptile import ReptileSettings
from tests.helpers import AUXILIARY, OPTIMISER, assert_same_weights, json_lines, metrics, weights
from tests.reference import LABELS, Reference, encode, sample_rows, stock_predictions

REPTILE = {"method": "reptile", "shot": 2, "queue": 3, "inner_steps": 2}
PROTONET = {"method": "protonet", "shot": 2, "queries": 1}
CASES = {
    "supervised": {"method": "supervised", "batch_size": 7},
    "reptile": REPTILE | {"steps": 4},  # the last of them is in the late fall
    "reptile by Eq. 3 alone": REPTILE
    | {
        "way": 2,
        "adam_state": "reset",
        "outer_lr": 1,
        "outer_momentum": 0,
        "outer_schedule": "linear",
    },
    "reptile with momentum": REPTILE
    | {"outer_momentum": 0.7, "outer_lr": 0.6, "outer_schedule": "constant", "adam_beta1": 0.4},
    "reptile with all of Adam kept": REPTILE | {"adam_state": "keep"},
    "reptile serial": REPTILE | {"update": "serial"},
    "reptile serial, Adam reset": REPTILE | {"update": "serial", "adam_state": "reset"},
    "reptile consecutive, Adam reset": REPTILE | {"update": "consecutive", "adam_state": "reset"},
    "protonet": PROTONET,
    "protonet, target in the queries": PROTONET
    | {"query_tasks": ["nli-fa"], "dce_weight": 0.5, "ce_weight": 2},
    "protonet 2-way, one language": PROTONET
    | {"way": 2, "episodes": "single", "distance_scale": 0.3},
}


def train(base, **settings):
    return metalearn.run(base | {"train": {"tasks": AUXILIARY, **settings}})["stages"][0]


def check_against_reference(base, settings, seen):
    start = train(base, steps=0)
    trained = train(base, **settings)
    reference = Reference(Path(start["dir"], "model"), {"tasks": AUXILIARY, **settings})
    getattr(reference, settings["method"])(seen["batches"])

    assert seen["losses"] == pytest.approx(reference.losses, abs=2e-5)
    logged = [record["loss"] for record in metrics(trained)]
    assert logged == pytest.approx(
        np.reshape(reference.losses, (settings["steps"], -1)).mean(1), abs=2e-5
    )
    (table,) = (name for name in weights(start) if "word_embeddings" in name)
    for actual, expected in zip(seen["gradients"], reference.gradients, strict=True):
        if table in actual:
            spread = torch.zeros_like(expected[table])
            spread[seen["tokens"]] = actual[table][:-1]
            actual[table] = spread
        torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)
    assert_same_weights(weights(trained), reference.model.state_dict(), 1e-5)
    unused_row_moved = not torch.equal(weights(trained)[table][-1], weights(start)[table][-1])
    assert unused_row_moved == (bool(settings["weight_decay"]) and "frozen_layers" not in settings)


@pytest.mark.parametrize("weight_decay", [0.0, 0.5])
@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert"])
@pytest.mark.parametrize("case", CASES)
def test_method_matches_plain_torch(base, tiny, seen, case, model_type, weight_decay):
    settings = {"steps": 3} | CASES[case] | OPTIMISER | {"clip": 2.0, "weight_decay": weight_decay}
    check_against_reference(base | {"model": str(tiny(model_type))}, settings, seen)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU updates every block")
@pytest.mark.parametrize("case", ["reptile", "reptile by Eq. 3 alone"])
def test_leaving_out_blocks_with_no_gradient_changes_nothing(base, seen, monkeypatch, case):
    shares, apply = set(), chunks.Update.apply_to_blocks

    def recording_apply(update, chunk, weights, gradient, blocks):
        shares.add(len(blocks) * chunks.BLOCK / len(gradient))
        apply(update, chunk, weights, gradient, blocks)

    monkeypatch.setattr(chunks, "_FEW_BLOCKS", 0.9)
    monkeypatch.setattr(chunks.Update, "apply_to_blocks", recording_apply)
    settings = CASES[case] | OPTIMISER | {"steps": 3, "shot": 1, "clip": 2.0, "weight_decay": 0.5}
    check_against_reference(base, settings, seen)
    assert shares >= {0, 1 / 3, 2 / 3}


@pytest.mark.parametrize("model_type", ["electra", "roformer"])
def test_other_encoders_match_too(base, tiny, seen, model_type):
    settings = CASES["reptile"] | OPTIMISER | {"steps": 2, "clip": 2.0, "weight_decay": 0.5}
    check_against_reference(base | {"model": str(tiny(model_type))}, settings, seen)


@pytest.mark.parametrize(
    ("case", "model_type", "layers"),
    [
        ("supervised", "xlm-roberta", {"layer_decay": 0.5}),
        ("supervised", "bert", {"frozen_layers": 2}),
        ("protonet", "bert", {"frozen_layers": 0, "layer_decay": 0.7}),
        ("reptile", "distilbert", {"frozen_layers": 1, "layer_decay": 0.7}),
    ],
)
def test_frozen_layers_and_falling_rates_match_too(base, tiny, seen, case, model_type, layers):
    settings = CASES[case] | OPTIMISER | layers | {"steps": 2, "clip": 2.0, "weight_decay": 0.5}
    check_against_reference(base | {"model": str(tiny(model_type))}, settings, seen)


@pytest.mark.parametrize("method", ["supervised", "maml"])
def test_frozen_weights_keep_every_bit_in_bf16(base, method):
    start = weights(train(base, steps=0))
    trained = weights(
        train(base | {"precision": "bf16"}, method=method, steps=2, frozen_layers=1, **OPTIMISER)
    )
    unmoved = {name for name in start if torch.equal(start[name], trained[name])}
    assert unmoved == {name for name in start if ".embeddings." in name or ".layer.0." in name}


@pytest.mark.parametrize(
    "settings",
    [{"schedule": "constant", "frozen_layers": 1}, REPTILE | {"outer_schedule": "constant"}],
)
def test_the_moving_average_is_the_weighted_mean_of_the_steps_and_leaves_training_alone(
    base, settings
):
    settings = settings | OPTIMISER | {"weight_decay": 0.5}
    stages = [train(base, steps=steps, **settings) for steps in (1, 2, 3)]
    averaged = train(base, steps=3, ema_decay=0.5, **settings)
    first, second, third = map(weights, stages)
    expected = {name: (first[name] + 2 * second[name] + 4 * third[name]) / 7 for name in first}
    assert_same_weights(weights(averaged), expected, 1e-6)
    assert metrics(averaged) == metrics(stages[-1])


def test_more_frozen_layers_than_the_model_has_are_refused(base):
    with pytest.raises(
        metalearn.UserError, match=r"train\.frozen_layers is 3, but .* has 2 layers"
    ):
        train(base, frozen_layers=3)


def test_settings_that_change_nothing_are_no_part_of_a_stage(base):
    """So stages that were finished without them keep their names."""
    stage = train(base, steps=0, frozen_layers=None, layer_decay=1, adam_beta1=0.9, ema_decay=0)
    identity = json.loads(Path(stage["dir"], "provenance.json").read_text())["identity"]
    assert "lr" in identity["settings"]
    assert not identity["settings"].keys() & {
        "frozen_layers",
        "layer_decay",
        "adam_beta1",
        "ema_decay",
    }


def test_an_epoch_holds_every_example_once_in_a_new_order(base, seen):
    train(base, tasks=["nli-en", "nli-de"], epochs=2, batch_size=256)
    assert [len(batch) for batch in seen["batches"]] == [256, 256, 88] * 2
    first, second = np.concatenate(seen["batches"]).reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == list(range(600))
    assert first != second


def test_a_reptile_task_keeps_its_language_and_classes_and_never_repeats_a_pair(base, seen):
    train(base, method="reptile", shot=5, way=2, steps=6)
    labels = np.array([row["label"] for task in AUXILIARY for row in sample_rows(task)])
    tasks = np.reshape(seen["batches"], (6 * 4, 3, 10))
    for task in tasks:
        assert len(set(task.ravel())) == 30
        assert len(set(task.ravel() // 300)) == 1
        assert all(
            np.unique(labels[batch], return_counts=True)[1].tolist() == [5, 5] for batch in task
        )
        assert len(set(labels[task.ravel()])) == 2
    assert {task[0, 0] // 300 for task in tasks} == {0, 1, 2, 3}


def test_the_serial_update_takes_the_queues_tasks_in_turn(base, seen):
    names, drawn = set(), {}
    for update in ("parallel", "consecutive", "serial"):
        seen["batches"].clear()
        names.add(train(base, method="reptile", shot=2, way=2, steps=2, update=update)["name"])
        drawn[update] = np.array(seen["batches"])
    by_task = drawn["parallel"].reshape(2, 4, 3, -1)  # outer step, task, inner step
    assert np.array_equal(drawn["serial"].reshape(2, 3, 4, -1), by_task.swapaxes(1, 2))
    assert np.array_equal(drawn["consecutive"], drawn["parallel"])
    assert len(names) == 3


def test_stages_that_were_stored_as_serial_are_found_by_the_consecutive_update_alone():
    def stored_as(update):
        return ReptileSettings.model_validate({"update": update}).identity()["update"]

    assert stored_as("consecutive") == "serial" != stored_as("serial")


def test_the_second_scenario_puts_the_target_in_queries_only(base, seen):
    stage = train(
        base, method="protonet", tasks=["nli-de", "nli-en"], query_tasks=["nli-fa"], shot=2, steps=3
    )
    for episode in np.array(seen["batches"]):
        assert len(set(episode)) == len(episode)
        assert np.bincount(episode[:12] // 300).tolist() == [6, 6]
        assert np.bincount(episode[12:] // 300).tolist() == [24, 24, 24]
    assert not stage["zero_shot"]


def test_prototype_predictions_are_the_nearest_class_mean_and_survive_export(base):
    settings = PROTONET | OPTIMISER | {"tasks": ["nli-en"], "steps": 20, "weight_decay": 0}
    stage = train(
        base, **settings, predict="prototypes", prototype_shot=1000, ce_weight=0, distance_scale=2
    )
    reference, test_rows = (
        Reference(Path(stage["dir"], "model"), settings),
        sample_rows("nli-fa", "test"),
    )
    with torch.no_grad():
        support = reference.embed(encode(reference.tokenizer, reference.rows))
        queries = reference.embed(encode(reference.tokenizer, test_rows))
    means = torch.stack(
        [support[[row["label"] == label for row in reference.rows]].mean(0) for label in LABELS]
    )
    nearest = [LABELS[label] for label in torch.cdist(queries, means).argmin(-1)]
    records = json_lines(Path(stage["dir"], "predictions/nli-fa.test.jsonl"))
    predicted = [record["prediction"] for record in records]
    chances = torch.tensor(
        [[record["probabilities"][label] for label in LABELS] for record in records]
    )
    torch.testing.assert_close(
        chances, (-2 * torch.cdist(queries, means) ** 2).softmax(-1), atol=1e-3, rtol=0
    )
    assert len(set(nearest)) > 1
    assert predicted == nearest == stock_predictions(Path(stage["dir"], "model"), test_rows)


def test_the_rate_rises_then_falls(base):
    stage = train(base, steps=10, warmup=0.3, lr=1.0e-3)
    expected = [0.25, 0.5, 0.75, 1, 6 / 7, 5 / 7, 4 / 7, 3 / 7, 2 / 7, 1 / 7]
    assert [1000 * record["lr"] for record in metrics(stage)] == pytest.approx(expected)
