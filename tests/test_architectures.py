"""Every model either works, or is refused before any training."""

import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import metalearn
from metalearn.errors import UserError
from metalearn.model import trial
from metalearn.model.check import Use, check_model
from metalearn.model.description import Head
from metalearn.model.pretrained import find_model
from tests.helpers import OPTIMISER, weights
from tests.reference import LABELS, encode, sample_rows
from tests.tiny import SAMPLE, write_model

FEW_ROWS = {"max_rows": {"train": 24, "dev": 6, "test": 12}, "target": None}
PAIRS = sample_rows("nli-fa", "test")[:12]
NLI, SPAN = Head(type="classifier", labels=LABELS), Head(type="span")
OTHERS = ["mpnet", "deberta-v2", "modernbert", "llama", "t5"]


def train(base, model, tasks, **settings):
    stage = OPTIMISER | {"tasks": tasks, "steps": 2} | settings
    (result,) = metalearn.run(base | FEW_ROWS | {"model": str(model), "train": stage})["stages"]
    return result


def refusal(base, model, tasks, **settings):
    with pytest.raises(UserError) as error:
        train(base, model, tasks, **settings)
    assert not list(Path(base["out"]).glob("train-*")), "it had begun"
    return str(error.value)


def edited(source, folder, file="config.json", **changes):
    shutil.copytree(source, folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@torch.no_grad()
def assert_transformers_classifies_alike(folder, rows=PAIRS):
    inputs = encode(AutoTokenizer.from_pretrained(folder), rows)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    pairs = [(row["premise"], row["hypothesis"]) for row in rows]
    records = metalearn.Predictor(folder, "fp32").predict(pairs)
    ours = torch.tensor([list(record["probabilities"].values()) for record in records])
    torch.testing.assert_close(ours, model(**inputs).logits.softmax(-1), atol=1e-4, rtol=0)


@torch.no_grad()
def answer_in_transformers(model, tokenizer, question, passage):
    inputs = tokenizer(question, passage, return_tensors="pt")
    outputs, parts = model(**inputs), inputs.sequence_ids()
    places = [place for place, part in enumerate(parts) if part == 1]
    first, last = max(
        ((first, last) for first in places for last in places if first <= last),
        key=lambda span: outputs.start_logits[0, span[0]] + outputs.end_logits[0, span[1]],
    )
    return passage[inputs.token_to_chars(first).start : inputs.token_to_chars(last).end]


def assert_transformers_answers_alike(folder):
    model, report = AutoModelForQuestionAnswering.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    asked = [(row["hypothesis"], row["premise"]) for row in PAIRS[:6]]
    answers = [
        record["prediction"] for record in metalearn.Predictor(folder, "fp32").predict(asked)
    ]
    assert answers == [answer_in_transformers(model, tokenizer, *pair) for pair in asked]


@pytest.mark.parametrize("model_type", OTHERS)
def test_a_classifier_trains_and_predicts_as_transformers_does(base, tiny, model_type):
    stage = train(base, tiny(model_type), ["nli-fa", "topics-fa"])
    assert_transformers_classifies_alike(Path(stage["dir"], "model"))


@pytest.mark.parametrize("model_type", ["modernbert", "llama"])
def test_a_qa_model_is_exported_with_its_other_heads(base, tiny, model_type):
    settings = base | FEW_ROWS | {"model": str(tiny(model_type)), "target": "qa-fa"}
    stage = OPTIMISER | {"tasks": ["qa-fa", "drop-en", "nli-fa"], "steps": 4}
    (result,) = metalearn.run(settings | {"train": stage})["stages"]
    assert_transformers_answers_alike(Path(result["dir"], "model"))


def test_modernbert_trained_for_qa_elsewhere_answers_as_it_does_there(tiny, tmp_path):
    folder = shutil.copytree(tiny("modernbert"), tmp_path / "model")
    AutoModelForQuestionAnswering.from_pretrained(tiny("modernbert")).save_pretrained(folder)
    assert_transformers_answers_alike(folder)


@pytest.mark.parametrize(
    ("model_type", "tasks", "settings", "message"),
    [
        ("olmo", ["qa-fa"], {}, "transformers has no QA model of type olmo"),
        ("llama", ["nli-fa"], {"method": "protonet", "shot": 1, "queries": 1}, "has no bias"),
        ("albert", ["nli-fa"], {"frozen_layers": 1}, "need separate layers"),
        ("t5", ["nli-fa"], {"layer_decay": 0.5}, "belong to no one layer"),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_training(
    base, tiny, model_type, tasks, settings, message
):
    assert message in refusal(base, tiny(model_type), tasks, **settings)


def test_a_later_stage_is_checked_before_the_first_trains(base, tiny):
    chain = [{"tasks": ["nli-en"], "steps": 1}, {"tasks": ["qa-fa"], "steps": 1}]
    with pytest.raises(UserError, match="exported for QA"):
        metalearn.run(base | FEW_ROWS | {"model": str(tiny("t5")), "train": chain})
    assert not list(Path(base["out"]).glob("train-*"))


def test_a_model_is_tried_once_and_not_when_nothing_is_left(base, tiny, tmp_path, monkeypatch):
    tried, settings = [], base | {"cache": str(tmp_path / "cache")}
    monkeypatch.setattr(trial.Trial, "run", lambda *_: tried.append(True))
    train(settings, tiny(), ["nli-en"], steps=0)
    train(settings, tiny(), ["nli-de"], steps=0)
    shutil.rmtree(tmp_path / "cache" / "checked")
    train(settings, tiny(), ["nli-en"], steps=0)
    assert len(tried) == 1


def test_a_wide_model_is_tried_on_a_narrow_copy(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "wide", "modernbert", hidden_size=96, intermediate_size=192)
    widths, load = set(), trial.load_model

    def load_and_note(*arguments, **options):
        hf_model = load(*arguments, **options)
        widths.add(hf_model.config.hidden_size)
        return hf_model

    monkeypatch.setattr(trial, "_SMALL_MODEL_BYTES", 0)
    monkeypatch.setattr(trial, "load_model", load_and_note)
    check_model("wide", find_model(str(folder), tmp_path), Use([SPAN, NLI], 32))
    assert widths == {24}


@pytest.mark.parametrize("model_type", ["mpnet", "roberta-prelayernorm"])
def test_positions_that_start_after_the_padding_id_are_counted(base, tmp_path, model_type):
    folder = write_model(tmp_path / "model", model_type, max_position_embeddings=34)
    assert "takes 32 tokens" in refusal(base | {"max_length": 34}, folder, ["nli-fa"])
    pairs = [(PAIRS[0]["premise"] * 20, row["hypothesis"], row["label"]) for row in PAIRS]
    assert len(list(metalearn.Predictor(folder).with_support(pairs).predict(pairs))) == len(pairs)


def test_a_limit_that_the_configuration_does_not_show_is_found(tiny, tmp_path):
    with pytest.raises(UserError, match="cannot read 512 tokens at once"):
        check_model("it", find_model(str(tiny("mpnet")), tmp_path), Use([NLI], 512))


@pytest.mark.parametrize(
    ("model_type", "model_pad", "tokenizer_pad"),
    [
        ("xlm-roberta", 0, "<pad>"),
        ("llama", 3, "<pad>"),
        ("llama", 9, "<pad>"),  # an ordinary word
        ("gpt2", None, "<added>"),  # it has no embedding
    ],
)
def test_a_tokenizer_may_pad_with_another_token_than_the_model(
    base, tmp_path, model_type, model_pad, tokenizer_pad
):
    model = write_model(tmp_path / "written", model_type, pad_token_id=model_pad)
    padding = {"pad_token": tokenizer_pad, "padding_side": "left"}
    model = edited(model, tmp_path / "model", "tokenizer_config.json", **padding)
    assert_transformers_classifies_alike(Path(train(base, model, ["nli-fa"])["dir"], "model"))


def test_a_decoder_is_shown_where_the_first_text_ends(base, tiny):
    folder = Path(train(base, tiny("gpt2"), ["nli-en"])["dir"], "model")
    a, b, c = sample_rows("nli-en")[0]["premise"].split()[:3]
    tokens = AutoTokenizer.from_pretrained(folder)(f"{a} {b}", c).tokens()
    assert tokens == ["<s>", a, b, "</s>", c]
    first, second = metalearn.Predictor(folder).predict([(f"{a} {b}", c), (a, f"{b} {c}")])
    assert first["probabilities"] != second["probabilities"]


def test_a_decoder_trained_elsewhere_keeps_its_way_of_joining_pairs(base, tiny, tmp_path):
    def trained_elsewhere(name, labels):
        folder = edited(tiny("llama"), tmp_path / name, "tokenizer_config.json", pad_token="<pad>")
        AutoModelForSequenceClassification.from_pretrained(
            tiny("llama"), id2label=dict(enumerate(labels)), pad_token_id=1
        ).save_pretrained(folder)
        return folder

    assert_transformers_classifies_alike(trained_elsewhere("nli", LABELS))
    sentiment = trained_elsewhere("sentiment", ["bad", "good"])
    assert "puts nothing between the two texts" in refusal(base, sentiment, ["nli-en"])


@pytest.mark.parametrize("model_type", ["deberta-v2", "mpnet"])
def test_relative_positions_are_frozen_with_the_embeddings(base, tiny, model_type):
    before = load_file(tiny(model_type) / "model.safetensors")
    after = weights(train(base, tiny(model_type), ["nli-en"], frozen_layers=1))
    after = {name.partition(".")[2]: weight for name, weight in after.items()}
    moved = {name for name in before.keys() & after if not torch.equal(before[name], after[name])}
    assert moved and all(name.startswith("encoder.layer.1.") for name in moved)


@pytest.fixture(scope="module")
def only_sentencepiece(tmp_path_factory):
    """Gives a model whose tokenizer is a sentencepiece file, with no tokenizer.json."""
    pieces = tmp_path_factory.mktemp("pieces") / "sentencepiece.bpe"
    sentencepiece.SentencePieceTrainer.train(
        input=SAMPLE / "fa.train.tsv", model_prefix=pieces, vocab_size=60, minloglevel=2
    )

    def model(folder, tokenizer_class, file):
        write_model(folder)
        (folder / "tokenizer.json").unlink()
        shutil.copy(f"{pieces}.model", folder / file)
        (folder / "tokenizer_config.json").write_text(f'{{"tokenizer_class": "{tokenizer_class}"}}')
        return folder

    return model


def test_a_sentencepiece_tokenizer_works(base, tmp_path, only_sentencepiece):
    model = only_sentencepiece(tmp_path / "model", "XLMRobertaTokenizer", "sentencepiece.bpe.model")
    folder = Path(train(base, model, ["nli-fa"])["dir"], "model")
    assert "<unk>" not in AutoTokenizer.from_pretrained(folder).tokenize(PAIRS[0]["premise"])
    assert_transformers_classifies_alike(folder)


def test_a_tokenizer_that_is_of_no_use_is_refused(base, tiny, tmp_path, only_sentencepiece):
    slow = only_sentencepiece(tmp_path / "slow", "BertGenerationTokenizer", "spiece.model")
    assert "where in a text each token is" in refusal(base, slow, ["qa-fa"])
    empty = only_sentencepiece(tmp_path / "empty", "XLMRobertaTokenizer", "elsewhere")
    assert "has no vocabulary" in refusal(base, empty, ["nli-fa"])
    small = write_model(tmp_path / "small", vocab_size=20)
    assert "has no embedding for" in refusal(base, small, ["nli-fa"])
