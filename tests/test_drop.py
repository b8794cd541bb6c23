"""DROP through the interfaces that people use."""

import csv
import json
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForQuestionAnswering

import metalearn
from metalearn.config.experiment import load_experiment
from metalearn.config.settings import ReadOptions
from metalearn.data.examples import Examples
from metalearn.errors import UserError
from metalearn.runs.prepare import Preparer
from metalearn.tasks import KINDS, task_kind
from metalearn.tasks.nli import NLI
from metalearn.training.recipe import recipes
from tests.helpers import base_settings, cli, cli_json, json_lines, metrics, weights
from tests.tiny import SAMPLE, write_model

TESTS = ["drop-de", "drop-en", "drop-fa", "drop-zh"]
pytestmark = pytest.mark.xdist_group("drop")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("drop-model"), "bert", "*.drop-*.json")


@pytest.fixture
def drop(model, tmp_path):
    return base_settings(model, tmp_path / "runs") | {"target": "drop-en"}


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    settings = base_settings(model, tmp_path_factory.mktemp("drop")) | {
        "target": "drop-de",
        "score": TESTS,
    }
    train = {
        "tasks": ["drop-en"],
        "steps": 150,
        "batch_size": 12,
        "lr": 5e-3,
        "reasoning_lr_factor": 2,
    }
    return metalearn.run(settings | {"train": train})["stages"][0]


def read(path, **layout):
    return Examples().extend(task_kind("drop").read(path, ReadOptions(**layout), "en"))


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("train", 7552),
        ("dev", 795),
        ("drop_contrast_sets_test", 947),
        *((f"parallel.{x}", 259) for x in ("en", "de", "zh", "fa")),
    ],
)
def test_public_files_are_read_whole(real_data, name, rows):
    examples = read(real_data / f"drop/{name}.json")
    assert (len(examples), examples.skipped) == (rows, {})
    if name.startswith("parallel"):
        assert Counter(one.gold[0]["type"] for one in examples.usable) == {
            "number": 155,
            "span": 81,
            "spans": 23,
        }


@pytest.mark.parametrize(
    ("passage", "message"),
    [
        ({"qa_pairs": [3]}, "passage p: expected a `passage` and a list"),
        (
            {"passage": "x", "qa_pairs": [{"question": "q", "answer": {"spans": [["a"]]}}]},
            "passage p, question 1: an answer",
        ),
        (
            {"passage": "x", "qa_pairs": [{"question": "q", "answer": {"text": "a"}}]},
            "passage p, question 1: an answer",
        ),
        ({"passage": ["x"], "qa_pairs": [{"question": "q", "answer": "a"}]}, "must be text"),
    ],
)
def test_a_broken_file_names_its_place(tmp_path, passage, message):
    (tmp_path / "drop.json").write_text(json.dumps({"p": passage}))
    with pytest.raises(UserError, match=message):
        read(tmp_path / "drop.json")


def test_the_model_learns_to_reason_and_is_scored_in_every_language(trained):
    assert trained["zero_shot"] and sorted(trained["scores"]) == TESTS
    english, german = (trained["scores"][task]["test"] for task in ("drop-en", "drop-de"))
    assert (
        english["by_type"]["number"]["em"] > 50
        and metrics(trained)[-1]["loss"] < metrics(trained)[0]["loss"] / 3
    )
    assert (english["f1"], german["f1"]) == (english["official_f1"], german["aware_f1"])
    assert {
        one["test"]["expressible"] for name, one in trained["scores"].items() if name != "drop-zh"
    } == {100}


def test_predict_and_score_repeat_the_run_and_show_derivations(trained, tmp_path):
    gold, output = SAMPLE / "de.drop-test.json", tmp_path / "answers.jsonl"
    cli("predict", trained["dir"], gold, "--language", "de", "precision=fp32", "-o", output)
    stored = json_lines(Path(trained["dir"], "predictions/drop-de.test.jsonl"))
    assert json_lines(output) == [
        {k: v for k, v in one.items() if k not in ("gold", "reach")} for one in stored
    ]
    assert (
        metalearn.score(gold, output, language="de")["f1"]
        == trained["scores"]["drop-de"]["test"]["f1"]
    )
    question = "How many trees did Oslo and Lima have together?"
    passage = "In 1990, Oslo had 1,200 trees. In 1985, Lima had 3,400 trees."
    (record,) = metalearn.Predictor(trained["dir"]).predict([(question, passage)], language="en")
    steps, _, total = record["derivation"].partition(" = ")
    assert (
        total
        == record["prediction"]
        == str(sum(map(int, steps.replace("- ", "-").replace("+ ", "").split())))
    )
    assert AutoModel.from_pretrained(Path(trained["dir"], "model")).config.task_kind == "drop"


def test_fine_tuning_starts_from_the_trained_heads(trained, drop):
    settings = drop | {"model": str(Path(trained["dir"], "model")), "finetune": {"steps": 0}}
    (stage,) = metalearn.run(settings)["stages"]
    assert stage["scores"]["drop-en"] == trained["scores"]["drop-en"]


def test_the_new_heads_learn_faster_than_the_encoder(drop):
    at_full_rate = {"lr": 1e-4, "warmup": 0}
    start, stepped = (
        weights(metalearn.run(drop | {"finetune": at_full_rate | {"steps": n}})["stages"][0])
        for n in (0, 1)
    )
    moved = {name: float((stepped[name] - start[name]).abs().max()) for name in start}
    assert moved["reasoning.token.0.weight"] == pytest.approx(
        1e-3, rel=0.01
    )  # Adam's first step is its rate
    assert moved["encoder.layer.0.output.dense.weight"] == pytest.approx(1e-4, rel=0.01)
    assert moved["pooler.dense.weight"] == 0


def test_span_only_counts_what_it_cannot_answer_and_scores_it_all(drop, tmp_path):
    (stage,) = metalearn.run(drop | {"kinds": {"drop": "drop-span"}, "finetune": {"steps": 2}})[
        "stages"
    ]
    assert stage["skipped"] == {"drop-en.train": {"whose answer the model cannot give": 60}}
    scores = stage["scores"]["drop-en"]["test"]
    assert (
        scores["n"],
        scores["errors"]["out of reach"],
        scores["by_type"]["number"]["expressible"],
    ) == (48, 24, 0)
    assert (
        AutoModelForQuestionAnswering.from_pretrained(Path(stage["dir"], "model")).config.task_kind
        == "drop-span"
    )
    predictions = metalearn.Predictor(stage["dir"], "fp32").predict(SAMPLE / "en.drop-test.json")
    assert metalearn.score(SAMPLE / "en.drop-test.json", predictions)["f1"] == scores["f1"]

    counts = cli_json("data", "squad", SAMPLE / "en.drop-train.json", tmp_path / "squad.json")
    assert counts == {"rows": 120, "without_a_span": 60, "skipped": 0}
    assert cli_json("data", "check", tmp_path / "squad.json")["labels"] == {
        "answerable": 60,
        "unanswerable": 60,
    }


@pytest.mark.parametrize(
    "method", [{"method": "reptile"}, {"method": "maml", "queries": 1, "inner_lr": 0.01}]
)
def test_meta_training_on_drop_with_other_kinds(drop, method):
    train = method | {
        "tasks": ["drop-en", "nli-en", "qa-fa"],
        "shot": 1,
        "steps": 3,
        "temperature": 100,
    }
    (stage,) = metalearn.run(drop | {"target": "drop-zh", "train": train})["stages"]
    assert {"loss/drop-en", "loss/nli-en", "loss/qa-fa"} <= {
        key for record in metrics(stage) for key in record
    }
    assert all(torch.isfinite(weight).all() for weight in weights(stage).values())


def test_a_test_passage_is_kept_from_training_in_any_language(drop, tmp_path):
    train, test = (
        json.loads((SAMPLE / f"en.drop-{split}.json").read_bytes()) for split in ("train", "test")
    )
    renamed = {"other": test["test1"] | {"passage": test["test1"]["passage"].upper() + " "}}
    (tmp_path / "train.json").write_text(json.dumps(train | renamed | {"test2": test["test2"]}))
    mine = {"kind": "drop", "language": "en", "train": str(tmp_path / "train.json")}
    settings = drop | {"tasks": {"mine": mine}, "train": {"tasks": ["mine"], "epochs": 1}}
    for target, left_out in (("drop-en", 12), ("drop-zh", 6)):  # by its text, and by its id
        (stage,) = metalearn.run(settings | {"target": target})["stages"]
        assert stage["skipped"]["mine.train"] == {"whose passage is in a test set": left_out}
        assert sum(record["pairs"] for record in metrics(stage)) == 132 - left_out
    with pytest.raises(
        UserError, match=r"drop-zh-few has no train rows left.*24 whose passage is in a test set"
    ):
        metalearn.run(drop | {"target": "drop-zh-few", "score": ["drop-en"], "finetune": {}})


def test_the_drop_grid_trains_once_for_all_languages_and_reports_by_type(model, tmp_path):
    assert [
        cli_json("grid", "drop", "--dry-run", cwd=tmp_path)[key] for key in ("cells", "stages")
    ] == [48, 20]
    settings = [
        f"model={model}",
        "sources=demo",
        f"out={tmp_path}",
        "train.steps=2",
        "finetune.steps=1",
    ]
    assert cli_json("grid", "drop", *settings)["stages"] == 10
    files = cli_json("report", "drop", f"out={tmp_path}")
    with Path(files["csv"]).open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 48 and {row["test_n"] for row in rows} == {"48", "12"}
    for config in tmp_path.glob("*/config.yaml"):
        experiment = load_experiment(config)
        assert (
            Preparer(experiment).stage(recipes(experiment, "test")[-1]).name == config.parent.name
        )
    page = Path(files["md"]).read_text(encoding="utf-8")
    assert (
        "| all | published span-only mBERT (Tables 2 and 3) | 27.16 / 30.99 | 11.94 / 17.34 | "
        "6.87 / 7.56 |" in page
    )
    assert page.count("| number | system=span-only | 24 of 24: 24 out of reach |") == 1
    assert "language-aware metric" in page
    # German has no dev set, so its cells show the English one's score, and say so.
    assert re.search("drop-de has no dev set to choose on. The best guess is .*=drop-de:", page)
    lines = (tmp_path / "grids/drop/results.md").read_text(encoding="utf-8").splitlines()
    noted = {re.search(r"target=(\S+)", line)[1] for line in lines if "dev is of drop-en" in line}
    assert noted == {"drop-de", "drop-zh", "drop-fa"}


class Swapped(NLI):
    name = "swapped"

    def read(self, *arguments):
        for example in super().read(*arguments):
            example.first, example.second = example.second, example.first
            yield example


def test_a_registered_kind_trains_and_predicts(base, monkeypatch):
    monkeypatch.setitem(KINDS, "swapped", "")  # so that it is gone afterwards
    metalearn.register_task_kind(Swapped)
    plain, swapped = (
        metalearn.run(base | {"finetune": {"steps": 2}, "kinds": {"nli": kind}})["stages"][0]
        for kind in ("nli", "swapped")
    )
    assert metrics(plain) != metrics(swapped)
    assert metalearn.Predictor(swapped["dir"]).kind.name == "swapped"
