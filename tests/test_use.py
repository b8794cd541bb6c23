"""predict and score, few-shot use, and fine-tuning on a few examples."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import metalearn
from metalearn.cli import app
from metalearn.errors import UserError
from metalearn.evaluation import predictor
from metalearn.runs.folders import StageFolder
from tests.helpers import base_settings, json_lines
from tests.reference import LABELS, Reference, encode, sample_rows
from tests.test_qa import SQUAD
from tests.tiny import SAMPLE


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    settings = base_settings(tiny(), tmp_path_factory.mktemp("use")) | {
        "precision": "bf16",
        "max_length": 18,
    }
    return metalearn.run(settings | {"finetune": {"method": "protonet", "steps": 8, "lr": 3e-3}})[
        "stages"
    ][0]


def test_the_commands_give_the_stages_own_predictions_and_score(trained, tmp_path, capsys):
    rows, unlabelled = sample_rows("nli-fa", "test"), tmp_path / "new.tsv"
    unlabelled.write_text(
        "".join(f"{row['premise']}\t{row['hypothesis']}\n" for row in rows), encoding="utf-8"
    )
    app(
        ["predict", trained["dir"], str(unlabelled), "-o", str(tmp_path / "out.jsonl")],
        standalone_mode=False,
    )
    stored = json_lines(Path(trained["dir"], "predictions/nli-fa.test.jsonl"))
    assert [(r["row"], r["prediction"]) for r in json_lines(tmp_path / "out.jsonl")] == [
        (r["row"], r["prediction"]) for r in stored
    ]
    app(
        ["score", str(SAMPLE / "fa.test.tsv"), str(tmp_path / "out.jsonl"), "--json"],
        standalone_mode=False,
    )
    assert json.loads(capsys.readouterr().out) == trained["scores"]["nli-fa"]["test"] | {
        "missing": 0,
        "skipped": 0,
    }


def test_a_file_is_streamed(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(predictor, "_CHUNK", 4)
    (tmp_path / "new.csv").write_text("premise,hypothesis\n" + "a,b\n" * 9 + "a,b,too many\n")
    records = metalearn.Predictor(trained["dir"]).predict(tmp_path / "new.csv")
    assert [next(records)["row"] for _ in range(8)] == list(range(1, 9))
    with pytest.raises(UserError, match="line 11"):
        next(records)


def test_a_few_labelled_pairs_classify_by_their_prototypes(trained):
    support, queries = sample_rows("nli-de")[:9], sample_rows("nli-de", "dev")
    model = metalearn.Predictor(trained["dir"])
    adapted = model.with_support([tuple(row.values()) for row in support])
    reference = Reference(Path(trained["dir"], "model"), {"tasks": []})
    with torch.no_grad():
        embedded, asked = (
            reference.embed(encode(reference.tokenizer, rows)) for rows in (support, queries)
        )
    means = torch.stack(
        [embedded[[row["label"] == label for row in support]].mean(0) for label in LABELS]
    )
    nearest, pairs = (
        [LABELS[n] for n in torch.cdist(asked, means).argmin(1)],
        [tuple(row.values()) for row in queries],
    )
    assert [record["prediction"] for record in adapted.predict(pairs)] == nearest
    assert [record["prediction"] for record in model.predict(pairs)] != nearest
    with pytest.raises(UserError, match="no example of contradiction"):
        model.with_support([tuple(row.values()) for row in support[:2]])


def test_a_model_with_no_trained_head_gives_no_random_labels(tiny):
    with pytest.raises(UserError, match="has no trained head"):
        next(metalearn.Predictor(tiny()).predict([("a", "b")]))


def test_score_counts_missing_rows_as_wrong_and_refuses_strays(tmp_path):
    gold = tmp_path / "gold.csv"
    gold.write_text("premise,hypothesis,label\na,b,e\na,b,-\na,b,n\na,b,c\n")
    records = [
        {"row": 4, "prediction": "contradiction"},
        {"row": 2, "prediction": "neutral"},
        {"row": 1, "prediction": "N"},
    ]
    assert metalearn.score(gold, records) == {
        "n": 3,
        "accuracy": pytest.approx(100 / 3),
        "macro_f1": pytest.approx(100 / 3),
        "missing": 1,
        "skipped": 1,
    }
    for extra, message in (
        ({"row": 5}, "no row for, like row 5"),
        ({"row": 1}, "a second prediction for row 1"),
        ({"row": 3, "prediction": 2}, "line 4: unknown label '2'"),
    ):
        with pytest.raises(UserError, match=message):
            metalearn.score(gold, [*records, {"prediction": "e"} | extra])


@pytest.mark.parametrize("indent", [None, 2])
def test_score_takes_the_usual_map_from_id_to_answer(tmp_path, indent):
    (tmp_path / "gold.json").write_text(json.dumps(SQUAD))
    (tmp_path / "answers.json").write_text(json.dumps({"1": "in Rome", "2": ""}, indent=indent))
    scores = metalearn.score(tmp_path / "gold.json", tmp_path / "answers.json")
    assert (scores["n"], scores["em"], scores["f1"]) == (
        2,
        50,
        pytest.approx(100 * (2 / 3 + 1) / 2),
    )


def test_k_examples_of_each_class_are_nested_and_picked_by_the_seed(base):
    def rows(count, seed):
        (stage,) = metalearn.run(
            base | {"seed": seed, "finetune": {"examples_per_class": count, "epochs": 1}}
        )["stages"]
        folder = StageFolder.find(stage["dir"])
        store = folder.stage().store(folder.stage().data["nli-fa"], "train")
        assert np.bincount(store.classes).tolist() == [count] * 3
        assert sum(record["pairs"] for record in folder.metrics()) == 3 * count
        return set(store.rows.tolist())

    assert rows(2, seed=0) < rows(5, seed=0) != rows(5, seed=1)
