"""Tasks that own their labels: reading them, a head for each label set, and the export."""

import csv
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from sklearn.metrics import f1_score
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import metalearn
from metalearn.data.examples import Examples
from metalearn.errors import UserError
from metalearn.tasks import task_for_file
from tests.helpers import OPTIMISER, assert_same_weights, json_lines, metrics, weights
from tests.reference import Reference, sample_rows
from tests.tiny import SAMPLE

TOPICS = ["animals", "food", "health", "sport", "weather"]


@pytest.fixture
def tiny(tiny):
    """With the words of the topic sample too."""
    return functools.partial(tiny, topics=True)


def topic_rows(language, split):
    with (SAMPLE / f"{language}.topics-{split}.tsv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def read(tmp_path, name, text, **settings):
    (tmp_path / name).write_text(text, encoding="utf-8")
    task, kind = task_for_file(tmp_path / name, settings)
    examples = Examples().extend(kind.read(tmp_path / name, task, task.language)).usable
    return task.kind, [(one.first, one.second, kind.stated_gold(one)) for one in examples]


@pytest.mark.parametrize(
    ("name", "text", "settings"),
    [
        ("a.csv", 'text,label\n"a, b",Yes\nc,no\nd,ＹＥＳ\ne,\nf,Yes\n', {}),
        ("a.tsv", "id\tcategory\tsentence\n1\tYes\ta, b\n2\tno\tc\n3\tYes\td\n4\tYes\tf\n", {}),
        (
            "a.csv",
            "\ufeffMy data\r\n\r\nTweet;Sentiment\r\na, b;Yes\r\nc;no\r\nd;Yes\r\nf;Yes\r\n",
            {},
        ),
        ("a.tsv", "a, b\tYes\nc\tno\nd\tYes\nf\tYes\n", {}),
        (
            "a.tsv",
            "Satz\tKlasse\na, b\tYes\nc\tno\nd\tYes\nf\tYes\n",
            {"columns": {"text": "Satz", "label": "Klasse"}},
        ),
        ("a.tsv", "review\tlabel\na, b\t1.0\nc\t0\nd\t1\ne\t-1\nf\t1\n", {"labels": ["no", "Yes"]}),
        (
            "a.jsonl",
            "".join(
                json.dumps({"text": text, "intent": label}) + "\n"
                for text, label in [("a, b", "Yes"), ("c", "no"), ("d", "Yes"), ("f", "Yes")]
            ),
            {},
        ),
    ],
)
def test_files_as_people_have_them_give_the_same_rows(tmp_path, name, text, settings):
    expected = [("a, b", "", "Yes"), ("c", "", "no"), ("d", "", "Yes"), ("f", "", "Yes")]
    assert read(tmp_path, name, text, **settings) == ("classification", expected)


def test_a_sentiment_file_is_not_taken_for_nli_by_its_neutral_rows(tmp_path):
    assert (
        read(tmp_path, "a.csv", "id,text,label\n1,a,neutral\n2,b,positive\n")[0] == "classification"
    )


def test_pairs_with_other_labels_than_nlis_are_classification(tmp_path):
    text = "sentence1,sentence2,label\na,b,same\nc,d,different\n"
    assert read(tmp_path, "a.csv", text) == (
        "classification",
        [("a", "b", "same"), ("c", "d", "different")],
    )


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("Satz\tKlasse\na\tja\nb\tnein\nc\tja\n", {}, "no header that names text, label"),
        (
            "text\tlabel\na\tyes\nb\tyess\n",
            {"labels": ["yes", "no"]},
            "line 3: unknown label 'yess', did you mean 'yes'",
        ),
        ("text\tlabel\na\tyes\nb\tyes.\n", {}, "has the labels 'yes' and 'yes.'"),
        ('{"text": "a", "label": ["x", "y"]}\n', {}, "line 1: a row must have one label"),
    ],
)
def test_a_doubtful_file_is_refused(tmp_path, text, settings, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, "a.txt", text, kind="classification", **settings)


@pytest.mark.parametrize(
    ("test_label", "train_label", "message"),
    [
        ("maybe", "no", r"test.csv, line 2: unknown label 'maybe'"),
        ("yes", "yes", "needs two labels or more"),
    ],
)
def test_the_training_file_declares_the_labels(base, tmp_path, test_label, train_label, message):
    (tmp_path / "train.csv").write_text(f"text,label\na,yes\nb,{train_label}\n")
    (tmp_path / "test.csv").write_text(f"text,label\nc,{test_label}\n")
    task = {
        "kind": "classification",
        "train": str(tmp_path / "train.csv"),
        "test": str(tmp_path / "test.csv"),
    }
    with pytest.raises(UserError, match=message):
        metalearn.run(base | {"tasks": {"mine": task}, "target": "mine", "finetune": {"steps": 1}})


def test_macro_f1_is_scikit_learns(tmp_path):
    gold, said = np.random.default_rng(0).choice(
        list("abcde"), (2, 200), p=[0.6, 0.2, 0.1, 0.07, 0.03]
    )
    said[0] = "only predicted"
    (tmp_path / "gold.csv").write_text("text,label\n" + "".join(f"x,{label}\n" for label in gold))
    scores = metalearn.score(tmp_path / "gold.csv", [{"prediction": label} for label in said])
    assert scores["macro_f1"] == pytest.approx(100 * f1_score(gold, said, average="macro"))
    assert scores["accuracy"] == pytest.approx(100 * np.mean(gold == said))


def test_two_label_nli_is_trained_on_and_answered_by_a_three_label_head(base, tmp_path):
    rows, path = sample_rows("nli-de", "dev"), tmp_path / "two.tsv"
    gold = ["entailment" if row["label"] == "entailment" else "not_entailment" for row in rows]
    lines = [
        f"{row['premise']}\t{row['hypothesis']}\t{label}\n"
        for row, label in zip(rows, gold, strict=True)
    ]
    path.write_text("".join(["sentence1\tsentence2\tlabel\n", *lines]), encoding="utf-8")
    stages = {"train": OPTIMISER | {"tasks": ["nli-de"], "steps": 30}, "finetune": {"steps": 1}}
    tasks = {"two": {"train": str(path), "test": str(path)}}
    three, two = metalearn.run(base | stages | {"tasks": tasks, "target": "two"})["stages"]
    predicted = list(metalearn.Predictor(three["dir"], "fp32").predict(path))
    assert len({one["prediction"] for one in predicted}) > 1
    assert metalearn.score(path, predicted).items() >= three["scores"]["two"]["test"].items()
    config = json.loads(Path(two["dir"], "model/config.json").read_text())
    assert list(config["id2label"].values()) == ["entailment", "not_entailment"]


class TwoLabelSets(Reference):
    """The plain reference, with a second output layer that torch passes over when it is unused."""

    def __init__(self, folder, settings):
        super().__init__(folder, settings | {"tasks": ["nli-en"]})
        self.topics = topic_rows("en", "train")
        self.model.second = torch.nn.Linear(self.model.config.hidden_size, len(TOPICS))
        self.model.second.load_state_dict(second_layer(folder))

    def forward(self, examples):
        if examples[0] < len(self.rows):
            return super().forward(examples)
        rows = [self.topics[number - len(self.rows)] for number in examples]
        inputs = self.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        labels = torch.tensor([TOPICS.index(row["label"]) for row in rows])
        return inputs, self.model.second(self.embed(inputs)), labels

    def protonet(self, batches):
        optimizer = self.optimizer()
        for examples in batches:
            inputs, logits, labels = self.forward(examples)
            embeddings, n = self.embed(inputs), len(labels.unique()) * self.settings["shot"]
            means = torch.stack([embeddings[:n][labels[:n] == c].mean(0) for c in labels.unique()])
            dce = F.cross_entropy(-(embeddings[n:, None] - means).pow(2).sum(-1), labels[n:])
            self.update(
                optimizer, dce + F.cross_entropy(logits[n:], labels[n:]), self.settings["lr"]
            )


def second_layer(folder):
    tensors = load_file(Path(folder, "heads.safetensors"))
    return {name.rpartition(".")[2]: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert"])
@pytest.mark.parametrize(
    "method",
    [
        {
            "method": "reptile",
            "shot": 2,
            "queue": 3,
            "inner_steps": 2,
            "temperature": 9,
            "steps": 3,
        },
        {
            "method": "protonet",
            "shot": 2,
            "queries": 1,
            "temperature": 9,
            "steps": 6,
            "distance_scale": 1,
            "schedule": "constant",
        },
        {"method": "supervised", "batch_size": 40, "steps": 8},
    ],
    ids=lambda method: method["method"],
)
def test_methods_over_two_label_sets_match_plain_torch(base, tiny, seen, method, model_type):
    train = (
        method | OPTIMISER | {"tasks": ["nli-en", "topics-en"], "weight_decay": 0.5, "clip": 2.0}
    )
    base |= {"model": str(tiny(model_type))}
    start, trained = (
        metalearn.run(base | {"train": train | change})["stages"][0]
        for change in ({"steps": 0}, {})
    )
    assert {batch[0] < 300 for batch in seen["batches"]} == {True, False}
    reference = TwoLabelSets(Path(start["dir"], "model"), train)
    getattr(reference, method["method"])(seen["batches"])
    assert seen["losses"] == pytest.approx(reference.losses, abs=2e-5)
    second = {
        f"second.{name}": x for name, x in second_layer(Path(trained["dir"], "model")).items()
    }
    assert_same_weights(weights(trained) | second, reference.model.state_dict(), 1e-5)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "distilbert"])
def test_the_export_has_the_targets_labels_and_every_head_predicts(base, tiny, model_type):
    train = OPTIMISER | {"tasks": ["nli-en", "topics-en", "topics-es"], "steps": 20}
    settings = {
        "model": str(tiny(model_type)),
        "train": train,
        "target": "topics-de",
        "score": ["nli-fa"],
    }
    (stage,) = metalearn.run(base | settings)["stages"]
    folder, texts = Path(stage["dir"], "model"), [row["text"] for row in topic_rows("de", "test")]
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    assert list(model.config.id2label.values()) == TOPICS and stage["zero_shot"]
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(-1)
    stored = json_lines(Path(stage["dir"], "predictions/topics-de.test.jsonl"))
    for records in (stored, metalearn.Predictor(folder, "fp32").predict(texts)):
        chances = torch.tensor([list(record["probabilities"].values()) for record in records])
        torch.testing.assert_close(chances, expected, atol=1e-4, rtol=0)
    on_nli = metalearn.Predictor(folder, "fp32", task="nli-en").predict(SAMPLE / "fa.test.tsv")
    assert (
        metalearn.score(SAMPLE / "fa.test.tsv", on_nli).items()
        >= stage["scores"]["nli-fa"]["test"].items()
    )


@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert"])
@pytest.mark.parametrize("last", ["qa-fa", "drop-en", "topics-es"])
def test_a_chain_keeps_the_heads_that_it_stops_training(base, tiny, model_type, last):
    first = OPTIMISER | {"tasks": ["nli-en", "topics-en", "qa-fa"], "steps": 6}
    chain = [first, {"tasks": [last], "steps": 0}, {"tasks": ["nli-en"], "steps": 0}]
    settings = {
        "model": str(tiny(model_type)),
        "train": chain,
        "drop_max_length": 64,
        "target": None,
        "score": ["nli-fa", "topics-de", "qa-fa"],
        "max_rows": {"dev": 9, "test": 9},
    }
    stages = metalearn.run(base | settings)["stages"]
    for name in ("nli-fa.test", "topics-de.test", "qa-fa.dev"):
        found = [json_lines(Path(stage["dir"], f"predictions/{name}.jsonl")) for stage in stages]
        assert found[0] == found[1] == found[2], name
    if last == "qa-fa":
        _, report = AutoModelForQuestionAnswering.from_pretrained(
            Path(stages[1]["dir"], "model"), output_loading_info=True
        )
        assert not report["missing_keys"]


@pytest.mark.parametrize(
    "method", [{"method": "protomaml"}, {"method": "protonet", "predict": "prototypes"}]
)
def test_prototypes_go_into_the_head_of_each_label_set(base, method):
    train = method | {
        "tasks": ["nli-en", "topics-en"],
        "shot": 1,
        "queries": 1,
        "steps": 4,
        "temperature": 9,
    }
    (stage,) = metalearn.run(base | {"train": train, "score": ["topics-en"]})["stages"]
    assert {"loss/nli-en", "loss/topics-en"} <= {key for record in metrics(stage) for key in record}
    folder = Path(stage["dir"], "model")
    by_head = metalearn.Predictor(folder, "fp32", task="topics-en")
    by_support = by_head.with_support(SAMPLE / "en.topics-train.tsv")
    first, second = (
        [one["prediction"] for one in model.predict(SAMPLE / "en.topics-test.tsv")]
        for model in (by_head, by_support)
    )
    assert first == second and len(set(first)) > 1


def test_a_file_of_bare_texts_is_predicted(tiny, tmp_path):
    (tmp_path / "new.csv").write_text('text\n"We talked, about dogs."\nWe talked, about rain.\n')
    model = metalearn.Predictor(tiny()).with_support(
        [("We talked, about dogs.", "pets"), ("We talked, about rain.", "sky")]
    )
    assert [one["prediction"] for one in model.predict(tmp_path / "new.csv")] == ["pets", "sky"]
