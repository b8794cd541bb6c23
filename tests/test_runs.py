"""Stage identity, the run folder, selection and export."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sklearn.metrics import f1_score

import metalearn
from metalearn.config.experiment import load_experiment
from metalearn.errors import UserError
from metalearn.evaluation.frozen import FrozenModel
from metalearn.methods import METHODS
from metalearn.methods.supervised import Supervised
from metalearn.runs.facts import recipe_facts
from metalearn.runs.folders import StageFolder
from metalearn.runs.prepare import Preparer
from metalearn.tasks.nli import NLI
from metalearn.training.recipe import recipes
from tests.helpers import (
    AUXILIARY,
    ROOT,
    assert_same_weights,
    cli_json,
    json_lines,
    metrics,
    starts,
    weights,
    write_config,
)
from tests.reference import LABELS, sample_rows, stock_predictions
from tests.tiny import SAMPLE
lazy from metalearn.engine.world import joined_world


@pytest.fixture
def two_stages(base):
    train = {"method": "reptile", "tasks": AUXILIARY, "shot": 2, "steps": 2, "lr": 1e-3}
    return base | {"train": train, "finetune": {"steps": 3, "lr": 1e-3}}


def names(settings, overrides=None):
    experiment = load_experiment(settings, overrides)
    return [Preparer(experiment).stage(recipe).name for recipe in recipes(experiment, "test")]


@pytest.mark.parametrize(
    ("overrides", "same"),
    [
        (
            {
                "parallel.ranks": 4,
                "parallel.shards": 2,
                "out": "elsewhere",
                "checkpoint.minutes": 1,
            },
            [True, True],
        ),
        ({"train.tasks": AUXILIARY[::-1], "train.queue": 4}, [True, True]),
        ({"finetune.lr": 2e-3}, [True, False]),
        ({"train.shot": 3}, [False, False]),
        ({"seed": 1}, [False, False]),
        ({"dropout": 0.2}, [False, False]),
        ({"max_length": 12}, [False, False]),
        ({"max_rows.train": 100}, [False, False]),
    ],
)
def test_a_name_changes_with_what_decides_the_result(two_stages, overrides, same):
    assert [
        a == b for a, b in zip(names(two_stages), names(two_stages, overrides), strict=True)
    ] == same


def test_a_name_follows_the_content_of_data_and_model_and_not_their_place(base, tiny, tmp_path):
    def name(model, data):
        return names(
            base | {"model": str(model), "tasks": {"nli-fa": {"train": str(data)}}, "finetune": {}}
        )

    original = name(tiny(), SAMPLE / "fa.train.tsv")
    model, data = shutil.copytree(tiny(), tmp_path / "model"), tmp_path / "moved.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in sample_rows("nli-fa")))
    assert name(model, data) == original
    data.write_text(data.read_text().replace("neutral", "entailment", 1))
    assert name(model, data) != original
    content = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert name(model, SAMPLE / "fa.train.tsv") != original


def test_the_run_folder_is_whole_and_its_config_gives_the_same_stages(two_stages):
    train, finetune = metalearn.run(two_stages)["stages"]
    folder = Path(finetune["dir"])
    expected = [
        "config.yaml",
        "metrics.jsonl",
        "model",
        "predictions",
        "provenance.json",
        "result.json",
        "stage.json",
    ]
    assert sorted(path.name for path in folder.iterdir()) == expected
    assert not list(folder.parent.glob("*.partial"))
    assert finetune["parent"] == train["name"]
    assert names(folder / "config.yaml") == [train["name"], finetune["name"]]
    assert (train["zero_shot"], train["chosen_on"]) == (True, AUXILIARY)
    assert (finetune["zero_shot"], finetune["chosen_on"]) == (False, ["nli-fa"])


def test_fine_tuning_starts_from_the_trained_model_with_its_head(two_stages):
    train, finetune = metalearn.run(two_stages, {"finetune.steps": 0})["stages"]
    assert_same_weights(weights(finetune), weights(train))


def test_a_target_that_joins_meta_training_is_not_zero_shot(two_stages):
    (stage,) = metalearn.run(two_stages, {"train.tasks": ["nli-en", "nli-fa"], "finetune": None})[
        "stages"
    ]
    assert (stage["zero_shot"], stage["chosen_on"]) == (False, ["nli-fa"])
    disguised = {
        "tasks.other": {"language": "fa", "train": SAMPLE / "fa.dev.tsv"},
        "train.tasks": ["other"],
    }
    assert not recipe_facts(recipes(load_experiment(two_stages, disguised), "test")[0]).zero_shot


def test_finished_stages_are_reused_and_a_deleted_model_is_made_again(two_stages):
    train, finetune = metalearn.run(two_stages)["stages"]
    before = weights(train)
    shutil.rmtree(Path(train["dir"], "model"))
    assert metalearn.run(two_stages)["stages"] == [
        one | {"reused": True} for one in (train, finetune)
    ]
    assert not train["reused"]
    assert not Path(train["dir"], "model").exists()
    metalearn.run(two_stages, {"finetune.method": "protonet"})
    assert_same_weights(weights(train), before)


def test_two_jobs_at_once_run_a_shared_stage_once(two_stages, tmp_path):
    config = write_config(tmp_path / "run.yaml", two_stages)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(
            lambda lr: cli_json("run", config, "train.steps=40", f"finetune.lr={lr}"), [1e-3, 2e-3]
        )
    assert first["stages"][0] | {"reused": None} == second["stages"][0] | {"reused": None}
    assert len(starts(first["stages"][0])) == 1


def test_the_model_that_did_best_on_dev_is_the_one_kept(base, monkeypatch):
    # Ten good steps, and then a rate that wrecks the model.
    monkeypatch.setattr(Supervised, "lr", lambda _, step: 1e-2 if step < 10 else 1.0)
    (stage,) = metalearn.run(base | {"finetune": {"steps": 20, "eval_every": 10}})["stages"]
    early, late = (record["dev"] for record in metrics(stage) if "dev" in record)
    assert early > late
    assert (stage["best_step"], stage["scores"]["nli-fa"]["dev"]["accuracy"]) == (10, early)
    assert_same_weights(
        weights(stage), weights(metalearn.run(base | {"finetune": {"steps": 10}})["stages"][0])
    )


@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert", "distilbert"])
def test_stock_transformers_gives_the_same_predictions_from_the_export(base, tiny, model_type):
    changes = {"model": str(tiny(model_type)), "precision": "bf16", "max_length": 16}
    finetune = {"method": "protonet", "steps": 20, "lr": 3e-3}
    (stage,) = metalearn.run(base | changes | {"finetune": finetune})["stages"]
    rows, model = sample_rows("nli-fa", "test"), Path(stage["dir"], "model")
    records = json_lines(Path(stage["dir"], "predictions/nli-fa.test.jsonl"))
    expected = stock_predictions(model, rows)
    assert len(set(expected)) > 1
    assert [record["prediction"] for record in records] == expected
    assert [record["gold"] for record in records] == [row["label"] for row in rows]
    accuracy = 100 * np.mean(
        [row["label"] == label for row, label in zip(rows, expected, strict=True)]
    )
    assert stage["scores"]["nli-fa"]["test"] == {
        "n": 150,
        "accuracy": pytest.approx(accuracy),
        "macro_f1": pytest.approx(
            100 * f1_score([row["label"] for row in rows], expected, average="macro")
        ),
    }
    config, original = (
        json.loads((folder / "config.json").read_text()) for folder in (model, tiny(model_type))
    )
    assert (list(config["id2label"].values()), config["vocab_size"]) == (
        LABELS,
        original["vocab_size"],
    )


def test_close_calls_that_bf16_gets_wrong_are_settled_in_fp32(base):
    (stage,) = metalearn.run(base | {"train": {"tasks": AUXILIARY, "steps": 0}})["stages"]
    folder, kind = StageFolder.find(stage["dir"]), NLI()
    stores = [task.store("train") for task in folder.stage().data.values()]
    with joined_world() as world:
        logits = FrozenModel(folder.model, world, "fp32").outputs(stores[0], kind)
        tensors = {name: tensor.clone() for name, tensor in weights(stage).items()}
        tensors["classifier.out_proj.bias"] -= torch.from_numpy(logits.mean(0))  # many close calls
        save_file(tensors, folder.model / "model.safetensors")
        exact, fast = (FrozenModel(folder.model, world, one) for one in ("fp32", "bf16"))
        expected = np.concatenate([exact.outputs(store, kind) for store in stores]).argmax(-1)
        rough = np.concatenate([fast.encode(store, kind).logits for store in stores])
        settled = np.concatenate([fast.outputs(store, kind) for store in stores])
    assert (rough.argmax(-1) != expected).any()
    assert (settled.argmax(-1) == expected).all()


class Frozen(Supervised):
    def lr(self, step):
        return 0.0


def test_a_registered_method_runs_on_ranks_that_we_start(base, monkeypatch):
    monkeypatch.setitem(METHODS, "frozen", "")  # so that it is removed again
    metalearn.register_method("frozen", Frozen)
    (start,) = metalearn.run(base | {"finetune": {"steps": 0}})["stages"]
    (stage,) = metalearn.run(
        base | {"finetune": {"method": "frozen", "steps": 2}, "parallel": {"ranks": 2}}
    )["stages"]
    assert starts(stage)[0]["shards"] == 2
    assert_same_weights(weights(stage), weights(start))


def test_torchrun_prints_one_result(two_stages, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    config = write_config(tmp_path / "run.yaml", two_stages)
    command = [*torchrun, "--nproc-per-node=2", ROOT / "launch.py", "run", config, "--json"]
    train, finetune = json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    )["stages"]
    assert (starts(train)[0]["groups"], starts(finetune)[0]["shards"]) == (2, 2)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"train.shot": 101},
            "nli-de has 100 training examples of entailment, and an episode needs 101",
        ),
        ({"train.way": 4}, "way is 4"),
        ({"max_length": 511}, "takes 510 tokens"),
        ({"parallel.ranks": 3, "parallel.shards": 2}, "does not divide"),
        ({"model": "./nowhere"}, "no such folder"),
        ({"train.tasks": ["nli-enn"]}, "did you mean 'nli-en'"),
        ({"train.method": "reptil"}, "did you mean 'reptile'"),
        ({"train.shoot": 2}, "unknown setting 'train.shoot', did you mean 'shot'"),
        (
            {"train.method": "protonet", "train.tasks": "qa-fa"},
            "ProtoNet needs classes, and qa-fa is a qa task",
        ),
        ({"train.method": "protomaml", "train.tasks": "qa-fa"}, "ProtoMAML needs classes"),
        ({"train.dreca": True, "train.tasks": "nli-en,qa-fa"}, "DReCa needs classes"),
        ({"train.method": "protomaml", "train.order": "second"}, "train.order='second'"),
        ({"train.method": "maml", "parallel": {"ranks": 2, "shards": 2}}, "ZeRO cannot shard"),
        ({"train.examples_per_class": 4}, "does not train on"),
        ({"finetune.examples_per_class": 101}, "nli-fa has 100 of entailment"),
        ({"target": None}, "Set target"),
        ({"train": None, "finetune": None}, "nothing to run"),
        ({"finetune.method": "protonet", "finetune.ce_weight": 0}, "leaves the head untrained"),
    ],
)
def test_mistakes_are_refused_before_anything_starts(two_stages, overrides, message):
    with pytest.raises(UserError, match=message):
        metalearn.run(two_stages, overrides)
    assert not Path(two_stages["out"]).exists()
