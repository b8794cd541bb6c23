"""Extractive QA: reading, windows, the metric, and training beside NLI."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import metalearn
from metalearn.config.settings import Lengths, Task
from metalearn.data.examples import Example
from metalearn.data.store import TokenStore
from metalearn.errors import UserError
from metalearn.tasks import kind_of_file
from metalearn.tasks.qa.kind import QA
from metalearn.tasks.qa.metric import match
from tests.helpers import OPTIMISER, assert_same_weights, json_lines, weights
from tests.reference import Reference, sample_rows
from tests.test_readers import read
from tests.tiny import SAMPLE

PASSAGE = "\ufeffIn Paris. In Rome."
ANSWER = {"answer_start": 14, "text": "Rome"}
SQUAD = {
    "data": [
        {
            "paragraphs": [
                {
                    "context": PASSAGE,
                    "qas": [
                        {"id": 1, "question": "Where?", "answers": [ANSWER]},
                        {"id": 2, "question": "When?", "answers": [], "is_impossible": True},
                    ],
                }
            ]
        }
    ]
}


def as_lines(key, *answers):
    rows = [
        {"question": question, key: PASSAGE, "answers": a}
        for question, a in zip(("Where?", "When?"), answers, strict=True)
    ]
    return "\n".join(map(json.dumps, rows))


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SQUAD),
        json.dumps(SQUAD, indent=2),
        as_lines("passage", [[14, "Rome"]], []),
        as_lines("passage", [[11, " Rome"]], []),
        as_lines(
            "context", {"answer_start": [14], "text": ["Rome"]}, {"answer_start": [], "text": []}
        ),
    ],
    ids=["SQuAD", "SQuAD indented", "ParsiNLU", "offset astray", "hub"],
)
def test_every_layout_gives_the_same_questions(tmp_path, text):
    examples = read(tmp_path / "a.json", text, kind="qa").usable
    assert [(one.first, one.second, one.gold) for one in examples] == [
        ("Where?", PASSAGE, [(14, "Rome")]),
        ("When?", PASSAGE, []),
    ]
    assert kind_of_file(tmp_path / "a.json", Task()) == "qa"


def test_bad_questions_are_counted_or_named(tmp_path):
    skipped = read(
        tmp_path / "a.jsonl", as_lines("passage", [[0, "Oslo"]], None), kind="qa"
    ).skipped
    assert skipped == {"without a gold answer": 1}
    with pytest.raises(UserError, match="line 2: answers must be a list"):
        read(tmp_path / "a.jsonl", as_lines("passage", [], [{"start": 14}]), kind="qa")
    with pytest.raises(UserError, match="no question column among title"):
        read(tmp_path / "a.json", '{"data": [{"title": "x"}]}', kind="qa")


@pytest.mark.parametrize(
    ("name", "questions", "unanswerable"),
    [
        ("persianqa/pqa_test.json", 930, 279),
        *((f"xquad/xquad.{language}.json", 1190, 0) for language in ("en", "de", "zh")),
        *(
            (f"parsinlu/reading_comprehension/{n}.jsonl", count, 0)
            for n, count in (("train", 600), ("dev", 125), ("eval", 570))
        ),
    ],
)
def test_public_files_give_their_published_counts(real_data, name, questions, unanswerable):
    if not (real_data / name).exists():
        pytest.skip(f"{name} is not in METALEARN_DATA")
    examples = read(real_data / name, kind=kind_of_file(real_data / name, Task())).usable
    assert (len(examples), sum(not example.gold for example in examples)) == (
        questions,
        unanswerable,
    )


@pytest.mark.parametrize(
    ("prediction", "answers", "language", "em", "f1"),
    [
        ("The Eiffel Tower!", ["eiffel tower"], "en", 1, 1),
        ("tall iron tower", ["the tower", "iron tower of Paris"], None, 0, 4 / 7),
        ("", [], "en", 1, 1),
        ("Paris", [], "en", 0, 0),
        ("", ["Paris"], "en", 0, 0),
        ("an", ["an"], "de", 1, 1),
        ("北京市。", ["北京"], "zh", 0, 0.8),
        ("«علي» ۱۲", ["علی 12"], "fa", 1, 1),
    ],
)
def test_metric(prediction, answers, language, em, f1):
    assert match(prediction, answers, language) == {"em": em, "f1": pytest.approx(f1)}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    words=st.integers(1, 90),
    question=st.integers(1, 30),
    length=st.integers(16, 48),
    data=st.data(),
)
def test_windows_cover_the_passage_and_their_targets_decode_to_the_answer(
    tiny, words, question, length, data
):
    tokenizer, pieces = AutoTokenizer.from_pretrained(tiny("bert")), [f"w{n}" for n in range(words)]
    first = data.draw(st.integers(0, words - 1))
    passage, answer = (
        " ".join(pieces),
        " ".join(pieces[first : first + data.draw(st.integers(1, 3))]),
    )
    example = Example("who " * question, passage, gold=[(passage.index(answer), answer)], row=1)
    store = TokenStore.in_memory(
        QA().encode([example], tokenizer, Lengths(qa_max_length=length, qa_overlap=4))
    )
    assert store.lengths.max() <= length
    covered = {
        passage[slice(*span)] for span in store.arrays["characters"][store.arrays["types"] == 1]
    }
    assert covered - {""} == set(pieces)
    logits = torch.zeros(len(store), length, 2).scatter_(
        1, torch.from_numpy(store.targets[:, None, :2]), 9.0
    )
    (record,) = QA().decode(
        QA().summarise(logits, torch.from_numpy(store.targets)).numpy(), store, abstain=True
    )
    assert record["prediction"] == answer


class TwoHeads(Reference):
    """The plain reference, with a span head that torch skips when a batch leaves it unused."""

    def __init__(self, folder, settings):
        super().__init__(folder, settings | {"tasks": ["nli-en"]})
        self.model.qa_outputs = torch.nn.Linear(self.model.config.hidden_size, 2)
        self.model.load_state_dict(weights({"dir": folder.parent}))
        self.questions = json_lines(SAMPLE / "fa.qa-train.jsonl")

    def fit(self, optimizer, examples, lr):
        if examples[0] < len(self.rows):
            return super().fit(optimizer, examples, lr)
        rows = [self.questions[number - len(self.rows)] for number in examples]
        inputs = self.tokenizer(
            [r["question"] for r in rows],
            [r["passage"] for r in rows],
            padding=True,
            return_tensors="pt",
        )
        spans = torch.zeros(len(rows), 2, dtype=torch.long)
        for n, row in enumerate(rows):
            for start, text in row["answers"]:
                spans[n] = torch.tensor(
                    [inputs.char_to_token(n, at, 1) for at in (start, start + len(text) - 1)]
                )
        logits = self.model.qa_outputs(self.model.base_model(**inputs).last_hidden_state)
        return self.update(
            optimizer,
            F.cross_entropy(logits.masked_fill(inputs.attention_mask[..., None] == 0, -1e9), spans),
            lr,
        )


@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert", "electra"])
@pytest.mark.parametrize(
    "method",
    [
        {
            "method": "reptile",
            "shot": 2,
            "queue": 3,
            "inner_steps": 2,
            "adam_state": "keep",
            "steps": 3,
        },
        {"method": "supervised", "batch_size": 16, "steps": 8},
    ],
    ids=["reptile", "supervised"],
)
def test_qa_beside_nli_matches_plain_torch(base, tiny, seen, method, model_type):
    train = method | OPTIMISER | {"tasks": ["nli-en", "qa-fa"], "weight_decay": 0.5, "clip": 2.0}
    base |= {"model": str(tiny(model_type))}
    start, trained = (
        metalearn.run(base | {"train": train | change})["stages"][0]
        for change in ({"steps": 0}, {})
    )
    assert {batch[0] < len(sample_rows("nli-en")) for batch in seen["batches"]} == {True, False}
    reference = TwoHeads(Path(start["dir"], "model"), train)
    getattr(reference, method["method"])(seen["batches"])
    assert seen["losses"] == pytest.approx(reference.losses, abs=2e-5)
    assert_same_weights(weights(trained), reference.model.state_dict(), 1e-5)
    assert trained["zero_shot"], "Persian QA is no Persian NLI"


def test_qa_as_the_target_learns_and_its_export_answers_alike_everywhere(base):
    base |= {"target": "qa-fa", "train": {"tasks": ["nli-en"], "steps": 1}}
    before, after = metalearn.run(base | {"finetune": {"steps": 60, "lr": 2e-2, "eval_every": 60}})[
        "stages"
    ]
    assert after["scores"]["qa-fa"]["dev"]["n"] == 40
    assert (
        after["dev_score"]
        == after["scores"]["qa-fa"]["dev"]["f1"]
        > before["scores"]["qa-fa"]["dev"]["f1"] + 10
    )

    folder, dev = Path(after["dir"]), SAMPLE / "fa.qa-dev.jsonl"
    stored = [record["prediction"] for record in json_lines(folder / "predictions/qa-fa.dev.jsonl")]
    predictor = metalearn.Predictor(folder, precision="fp32")
    assert [record["prediction"] for record in predictor.predict(dev, abstain=True)] == stored
    scores = metalearn.score(dev, folder / "predictions/qa-fa.dev.jsonl", language="fa")
    assert scores.items() >= after["scores"]["qa-fa"]["dev"].items()

    model, tokenizer = (
        auto.from_pretrained(folder / "model")
        for auto in (AutoModelForQuestionAnswering, AutoTokenizer)
    )
    for row, record in zip(json_lines(dev), predictor.predict(dev), strict=True):
        inputs = tokenizer(row["question"], row["passage"], return_tensors="pt")
        output, places = model(**inputs), np.flatnonzero(np.array(inputs.sequence_ids()) == 1)
        spans = [(a, b) for a in places for b in places if a <= b]
        first, last = max(
            spans, key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]]
        )
        assert (
            record["prediction"]
            == row["passage"][inputs.token_to_chars(first).start : inputs.token_to_chars(last).end]
        )
