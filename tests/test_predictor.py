"""A Predictor reads texts as its stage did, and never guesses what a classifier's outputs mean."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import metalearn
from metalearn.cli import app
from metalearn.errors import UserError
from metalearn.evaluation import frozen
from tests.helpers import base_settings, json_lines
from tests.reference import encode, sample_rows
from tests.test_migration import unpack
from tests.tiny import SAMPLE

ROWS = sample_rows("nli-fa", "test")
PAIRS = [(row["premise"], row["hypothesis"]) for row in ROWS]
ORDER = ["contradiction", "entailment", "neutral"]
SENTIMENT = ["negative", "neutral", "positive"]


@pytest.fixture(scope="module")
def classifier(tiny, tmp_path_factory):
    """Gives a three-way classifier from elsewhere, and the output that it picks for each pair."""
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=3)
    with torch.no_grad():
        logits = model(**encode(AutoTokenizer.from_pretrained(tiny()), ROWS)).logits
        model.classifier.out_proj.bias -= logits.mean(0)  # so that every output is picked
    picked = (logits - logits.mean(0)).argmax(-1).tolist()
    assert len(set(picked)) == 3

    def with_names(names=("LABEL_0", "LABEL_1", "LABEL_2")):
        folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("classifier") / "model")
        model.config.id2label = dict(enumerate(names))
        model.config.label2id = {name: number for number, name in enumerate(names)}
        model.save_pretrained(folder)
        return folder, picked

    return with_names


def predictions(records):
    return [record["prediction"] for record in records]


def test_predict_needs_the_order_of_unnamed_outputs(classifier, tmp_path):
    folder, picked = classifier()
    with pytest.raises(UserError, match=r"LABEL_0 to LABEL_2.*`labels`"):
        next(metalearn.Predictor(folder).predict(PAIRS))
    expected, output = [ORDER[number] for number in picked], tmp_path / "out.jsonl"
    assert predictions(metalearn.Predictor(folder, labels=ORDER).predict(PAIRS)) == expected
    arguments = [folder, SAMPLE / "fa.test.tsv", f"labels=[{','.join(ORDER)}]", "-o", output]
    app(["predict", *map(str, arguments)], standalone_mode=False)
    assert predictions(json_lines(output)) == expected


@pytest.mark.parametrize(
    "work", [{"finetune": {"steps": 0}}, {"evaluate": {"shots": 0}}], ids=["stage", "evaluation"]
)
def test_a_run_needs_the_order_of_unnamed_outputs(base, classifier, work):
    folder, picked = classifier()
    settings = base | work | {"model": str(folder)}
    with pytest.raises(UserError, match=r"LABEL_0 to LABEL_2.*`labels`"):
        metalearn.run(settings)
    for order in (ORDER, ORDER[::-1]):
        (evaluation,) = metalearn.run(settings | {"labels": order})["evaluations"]
        found = predictions(json_lines(Path(evaluation["dir"], "test.jsonl")))
        assert found == [order[number] for number in picked]


def test_prototypes_need_no_names_for_the_outputs(base, classifier):
    settings = {"model": str(classifier()[0]), "target": None, "max_rows": {"dev": 6, "test": 6}}
    evaluate = {"tasks": "nli-fa", "shots": 1, "draws": 1}
    assert len(metalearn.run(base | settings | {"evaluate": evaluate})["evaluations"]) == 1


def test_a_sentiment_head_is_never_read_as_nli(base, classifier):
    folder, picked = classifier(SENTIMENT)
    found = predictions(metalearn.Predictor(folder).predict(PAIRS))
    assert found == [SENTIMENT[number] for number in picked]
    with pytest.raises(UserError, match="needs a head for a task's labels"):
        metalearn.run(base | {"model": str(folder), "evaluate": {"shots": 0}})
    scoring = base | {"model": str(folder), "finetune": {"steps": 0}}
    with pytest.raises(UserError, match="predicts negative, neutral, positive, and the task's"):
        metalearn.run(scoring)
    (named,) = metalearn.run(scoring | {"labels": ORDER})["stages"]
    stored = json_lines(Path(named["dir"], "predictions/nli-fa.test.jsonl"))
    assert predictions(stored) == [ORDER[number] for number in picked]
    (stage,) = metalearn.run(scoring | {"finetune": {"steps": 1, "lr": 1e-30}})["stages"]
    old, new = (
        AutoModelForSequenceClassification.from_pretrained(one).classifier.out_proj.weight
        for one in (folder, Path(stage["dir"], "model"))
    )
    assert not torch.isin(new, old).any()


def test_labels_must_fit_a_classifier(classifier, tiny):
    for labels in (ORDER[:2], ["yes", "no", "Yes"]):
        with pytest.raises(UserError, match="needs 3 different names"):
            metalearn.Predictor(classifier()[0], labels=labels)
    with pytest.raises(UserError, match="has none that need names"):
        metalearn.Predictor(tiny(), labels=ORDER)


@pytest.fixture(scope="module")
def qa_stage(tiny, tmp_path_factory):
    """A stage whose windows are shorter than its passages, and do not overlap."""
    settings = base_settings(tiny(), tmp_path_factory.mktemp("qa"))
    settings |= {"target": "qa-fa", "qa_max_length": 16, "qa_overlap": 0, "finetune": {"steps": 0}}
    return Path(metalearn.run(settings)["stages"][0]["dir"])


@pytest.mark.parametrize("exported_by", ["this version", "0.1.0"])
def test_predict_has_the_stages_windows_and_precision(qa_stage, tmp_path, monkeypatch, exported_by):
    if exported_by == "0.1.0":
        model = shutil.copytree(qa_stage, tmp_path / "stage") / "model"
        config = json.loads((model / "config.json").read_text())
        del config["metalearn"]
        (model / "config.json").write_text(json.dumps(config))
    else:
        model = shutil.copytree(qa_stage / "model", tmp_path / "model")
    asked = []
    monkeypatch.setattr(
        frozen, "resolve_precision", lambda name, _: asked.append(name) or torch.float32
    )
    found = predictions(metalearn.Predictor(model).predict(SAMPLE / "fa.qa-dev.jsonl"))
    assert found == predictions(json_lines(qa_stage / "predictions" / "qa-fa.dev.jsonl"))
    assert asked == ["fp32"]


def test_a_released_stage_predicts_what_it_stored(tmp_path):
    stage = unpack(tmp_path) / "finetune-supervised-e4376e7c3006"
    (stored,) = map(json_lines, (stage / "predictions").glob("nli-fa.test.jsonl"))
    records = {one["row"]: one for one in metalearn.Predictor(stage).predict(PAIRS)}
    for one in stored:
        assert records[one["row"]]["probabilities"] == pytest.approx(one["probabilities"], abs=2e-4)
