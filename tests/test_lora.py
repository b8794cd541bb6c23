"""LoRA against peft, and adapters wherever a model is taken."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModel, AutoTokenizer
from transformers import AutoModelForQuestionAnswering as SpanModel
from transformers import AutoModelForSequenceClassification as Classifier
lazy import peft

import metalearn
from metalearn import UserError
from metalearn.methods.supervised import Supervised, SupervisedSettings
from metalearn.model.loading import load_model
from metalearn.model.pretrained import find_model, read_description
from tests import local_jobs
from tests.helpers import OPTIMISER, assert_identical, assert_same_weights, json_lines, weights
from tests.reference import LABELS, Reference, encode, sample_rows
from tests.test_hub import Hub
from tests.tiny import SAMPLE

jobs_in_process = local_jobs.jobs_in_process

LORA = OPTIMISER | {"tasks": ["nli-en"], "steps": 2, "lr": 0.02, "lora": {"rank": 4, "alpha": 6}}
FULL = LORA | {"lora": None}
ROWS = sample_rows("nli-fa", "test")[:8]
PAIRS = [(row["premise"], row["hypothesis"]) for row in ROWS]


@pytest.fixture
def few(base):
    return base | {"max_rows": {"dev": 9, "test": 9}}


def train(settings, *stages):
    return metalearn.run(settings | {"train": list(stages)})["stages"]


def folder(stage):
    return Path(stage["dir"], "model")


def loaded(model):
    """All that we load from a model's folder, with any adapter merged in."""
    return load_model(model, read_description(model).heads).state_dict()


def probabilities(model):
    records = metalearn.Predictor(model, "fp32").predict(PAIRS)
    return torch.tensor([list(record["probabilities"].values()) for record in records])


def in_peft(model, auto_class=Classifier, **options):
    """As docs/lora.md says to load it."""
    base = peft.PeftConfig.from_pretrained(model).base_model_name_or_path
    whole = auto_class.from_pretrained(base, config=AutoConfig.from_pretrained(model))
    return peft.PeftModel.from_pretrained(whole, model, **options)


class PeftReference(Reference):
    def __init__(self, model, settings):
        super().__init__(peft.PeftConfig.from_pretrained(model).base_model_name_or_path, settings)
        self.adapted = in_peft(model, is_trainable=True).eval()
        self.model = self.adapted.get_base_model()
        self.tokenizer = AutoTokenizer.from_pretrained(model)

    def optimizer(self):
        frozen = [one for one in self.model.parameters() if not one.requires_grad]
        optimizer = super().optimizer()
        for parameter in frozen:
            parameter.requires_grad_(False)
        return optimizer


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("xlm-roberta", {"method": "supervised", "batch_size": 7, "layer_decay": 0.5}),
        ("bert", {"method": "protonet", "shot": 2, "queries": 1}),
        ("gpt2", {"method": "supervised", "batch_size": 7}),
    ],
)
def test_training_matches_peft(few, tiny, seen, tmp_path, model_type, changes):
    few |= {"model": str(tiny(model_type))}
    settings = LORA | changes | {"steps": 3, "clip": 2.0, "weight_decay": 0.5}
    (start,), (stage,) = train(few, settings | {"steps": 0}), train(few, settings)
    reference = PeftReference(folder(start), settings)
    getattr(reference, settings["method"])(seen["batches"])
    assert seen["losses"] == pytest.approx(reference.losses, abs=2e-5)
    merged = Classifier.from_pretrained(metalearn.merge(stage["dir"], tmp_path / "merged"))
    expected = reference.adapted.merge_and_unload().state_dict()
    assert_same_weights(merged.state_dict(), expected, 2e-5)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "modernbert", "deberta-v2", "albert", "t5"])
def test_peft_and_the_merged_model_predict_what_we_do(few, tiny, command, tmp_path, model_type):
    (stage,) = train(few | {"model": str(tiny(model_type))}, LORA)
    assert not (folder(stage) / "model.safetensors").exists()
    assert all(one.any() for name, one in weights(stage).items() if "lora_B" in name)
    merged = command("merge", stage["dir"], tmp_path / "merged")["dir"]
    inputs, ours = encode(AutoTokenizer.from_pretrained(merged), ROWS), probabilities(stage["dir"])
    for model in (
        in_peft(folder(stage)).get_base_model(),
        Classifier.from_pretrained(merged),
    ):
        assert list(model.config.id2label.values()) == LABELS
        torch.testing.assert_close(model(**inputs).logits.softmax(-1), ours, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match=r"exists\. Name a new folder"):
        metalearn.merge(stage["dir"], merged)
    with pytest.raises(UserError, match="is a whole model already"):
        metalearn.merge(merged, tmp_path / "again")


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys.*(reasoning|ridge_tuner)")
@pytest.mark.parametrize(
    ("model_type", "changes", "auto_class", "output"),
    [
        ("modernbert", {"tasks": ["qa-fa"]}, SpanModel, "start_logits"),
        ("llama", {"tasks": ["qa-fa"]}, SpanModel, "end_logits"),
        ("bert", {"tasks": ["drop-en"]}, AutoModel, "last_hidden_state"),
        ("bert", {"method": "ridge", "encoder": "trained", "queue": 1}, AutoModel, "pooler_output"),
    ],
)
def test_other_heads_are_stored_as_they_were_trained(
    few, tiny, tmp_path, monkeypatch, model_type, changes, auto_class, output
):
    """An adapter with a second head too, against the whole model that the same weights give."""
    few |= {"model": str(tiny(model_type)), "target": None, "drop_max_length": 64}
    trained, export = {}, metalearn.training.train.export

    def recording(stage, start, network, weights, *rest):
        trained.clear(), trained.update(weights)
        export(stage, start, network, weights, *rest)

    monkeypatch.setattr("metalearn.training.train.export", recording)
    _, stage = train(few, LORA, LORA | changes)
    ours = loaded(folder(stage))
    names = [name for name in ours if "layer" in name or name.startswith(("qa_", "reas", "ridge"))]
    assert_same_weights({one: ours[one] for one in names}, {one: trained[one] for one in names})
    merged = metalearn.merge(stage["dir"], tmp_path / "merged")
    assert_same_weights(loaded(merged), ours)
    inputs = encode(AutoTokenizer.from_pretrained(merged), ROWS)
    theirs = in_peft(folder(stage), auto_class).get_base_model()(**inputs)[output]
    expected = auto_class.from_pretrained(merged)(**inputs)[output]
    torch.testing.assert_close(theirs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["maml", "protomaml", "reptile"])
def test_a_method_moves_the_matrices_and_the_head_and_nothing_else(few, method):
    settings = LORA | {"method": method, "shot": 1, "queue": 1}
    before, after = (loaded(folder(*train(few, settings | {"steps": n}))) for n in (0, 1))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    matrices = {name for name in before if ".layer." in name and before[name].ndim == 2}
    assert moved == matrices | {name for name in before if name.startswith("classifier.")}


@pytest.mark.parametrize(
    ("child", "stored_rank", "trained_rows"),
    [
        ({}, 4, 4),
        ({"lora": {"rank": 6}}, 6, 6),
        ({"lora": {"rank": 1}}, 4, 1),
        ({"frozen_layers": 1}, 4, 0),
    ],
)
def test_a_child_goes_on_from_its_parents_adapter(few, seen, child, stored_rank, trained_rows):
    still = LORA | child | {"lr": 1e-12, "steps": 1}
    parent, unmoved = train(few, LORA, still)
    assert_same_weights(loaded(folder(unmoved)), loaded(folder(parent)), 1e-6)
    train(few, LORA, FULL | {"steps": 1})
    assert seen["losses"][-2] == pytest.approx(seen["losses"][-1], abs=1e-5)  # as trained, too
    _, moved = train(few, LORA, LORA | child)
    (name,) = (one for one in weights(moved) if "layer.0.output.dense.lora_A" in one)
    is_moved = ~weights(moved)[name].isclose(weights(unmoved)[name], atol=1e-9).all(1)
    assert is_moved.tolist() == [row < trained_rows for row in range(stored_rank)]
    shutil.rmtree(parent["dir"])
    assert probabilities(moved["dir"]).isfinite().all()


def test_layers_that_a_parent_froze_learn_in_its_child(few):
    stages = train(few, LORA | {"frozen_layers": 1}, LORA)
    name = "base_model.model.roberta.encoder.layer.0.output.dense.lora_B.weight"
    assert [bool(weights(stage)[name].all()) for stage in stages] == [False, True]


def test_a_stopped_stage_resumes_from_small_checkpoints(few, monkeypatch, tmp_path):
    settings = LORA | {"steps": 3, "eval_every": 1, "ema_decay": 0.5}
    few |= {"checkpoint": {"steps": 1}, "dropout": 0.1}
    step = Supervised.step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Supervised, "step", lambda self, n: (1 / (2 - n), step(self, n)))
        train(few, settings)
    (best,) = Path(few["out"]).glob("*.partial/checkpoints/step-*2/best.safetensors")
    assert all("lora_" in name or name.startswith("classifier.") for name in load_file(best))
    assert_identical(*train(few, settings), *train(few | {"out": tmp_path / "other"}, settings))


def test_evaluations_fit_and_analyze_take_an_adapter(few, command, tmp_path, jobs_in_process):
    (stage,) = train(few, LORA)
    merged = metalearn.merge(stage["dir"], tmp_path / "merged")
    tuning = {"steps": 2, "lora": LORA["lora"]}
    asked = {"shots": [0, 2], "draws": 1, "adapt": ["prototypes"]}
    results = [
        metalearn.run(few | {"model": str(model), "evaluate": asked})["evaluations"]
        for model in (stage["dir"], merged)
    ]
    assert [one["scores"] for one in results[0]] == [one["scores"] for one in results[1]]
    asked |= {"shots": [2], "adapt": "finetune", "finetune": tuning, "save_models": True}
    metalearn.run(few | {"model": stage["dir"], "evaluate": asked, "max_rows": {"dev": 1}})
    (saved,) = Path(few["out"]).glob("evaluations/*/*/model")
    assert (saved / "adapter_model.safetensors").exists()
    scored = [one["prediction"] for one in json_lines(saved.parent / "test.jsonl")][: len(PAIRS)]
    assert [LABELS[label] for label in probabilities(saved).argmax(1)] == scored

    for model, output in [(stage["dir"], "a"), (merged, "b")]:
        metalearn.fit(SAMPLE / "en.dev.tsv", model=model, output=tmp_path / output)
    assert (tmp_path / "a" / "model.safetensors").exists()  # so it works wherever it is moved
    assert torch.equal(probabilities(tmp_path / "a"), probabilities(tmp_path / "b"))
    command("analyze", stage["dir"], "--rows=30")
    cca = json.loads(Path(stage["dir"], "analysis.json").read_bytes())["cca"]
    assert cca[-1] < 0.9999 < cca[0]
    card = (folder(stage) / "README.md").read_text()
    assert "library_name: peft" in card and str(tmp_path.parent) not in card


def test_a_base_is_kept_while_an_adapter_needs_it(few, command, tmp_path, jobs_in_process):
    grid = few | {"train": [FULL, LORA, LORA], "keep_models": "final"}
    disk = metalearn.grid(grid, dry_run=True)["disk"]
    metalearn.grid(grid)
    out, moved = Path(few["out"]), tmp_path / "elsewhere" / "moved"
    kept = {(model / "lora.json").exists(): model.parent for model in out.glob("*/model")}
    assert len(kept) == len(list(out.glob("*/model"))) == 2
    size = sum(file.stat().st_size for file in out.glob("*/model/*"))
    assert disk["models"] == pytest.approx(size, rel=0.1)
    before = find_model(str(kept[True]), tmp_path).digest, probabilities(kept[True]).tolist()
    shutil.move(out, moved)
    adapter, base = (moved / kept[is_adapter].name for is_adapter in (True, False))
    assert (find_model(str(adapter), tmp_path).digest, probabilities(adapter).tolist()) == before

    (other,) = train(few | {"model": str(adapter)}, LORA)  # in another `out`
    shutil.rmtree(moved / "grids")
    command("clean", f"out={moved}", "--yes")
    assert [path.parent for path in moved.glob("*/model")] == [base]
    assert probabilities(other["dir"]).isfinite().all()
    command("clean", f"out={out}", "--yes")
    command("clean", f"out={moved}", "--yes")
    assert not base.exists()


def test_a_changed_or_missing_base_is_refused(few, tmp_path):
    model = shutil.copytree(few["model"], tmp_path / "base")
    (stage,) = train(few | {"model": str(model)}, LORA | {"steps": 0})
    tensors = {name: 2 * one for name, one in load_file(model / "model.safetensors").items()}
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match=f"model in {model}, whose weights have changed"):
        metalearn.Predictor(stage["dir"])
    (second,) = train(few | {"model": str(model)}, LORA | {"steps": 0})
    assert_same_weights(weights(second), weights(stage))
    assert second["model_digest"] != stage["model_digest"]
    shutil.rmtree(model)
    with pytest.raises(UserError, match=f"model in {model}, which is gone"):
        metalearn.Predictor(second["dir"])
    (folder(stage) / "lora.json").unlink()
    with pytest.raises(UserError, match="an adapter that metalearn did not train"):
        metalearn.Predictor(stage["dir"])


def test_a_base_from_the_hub_is_named_by_its_commit(few, tmp_path, monkeypatch):
    """Even under `labels`, which stand the cache's copy in for it."""
    commit = "a" * 40
    snapshot = tmp_path / "hub" / "models--lab--tiny" / "snapshots" / commit
    shutil.copytree(few["model"], snapshot)
    Classifier.from_pretrained(few["model"], num_labels=3).save_pretrained(snapshot)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    (stage,) = train(few | {"model": f"lab/tiny@{commit}", "labels": LABELS}, LORA)
    config = json.loads((folder(stage) / "adapter_config.json").read_bytes())
    assert (config["base_model_name_or_path"], config["revision"]) == ("lab/tiny", commit)
    assert not any(str(tmp_path).encode() in one.read_bytes() for one in folder(stage).iterdir())
    shared = shutil.move(folder(stage), tmp_path / "shared")
    assert probabilities(shared).isfinite().all()
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:  # for a machine that lacks the base
        server.commits = {commit: {path.name: path.read_bytes() for path in snapshot.iterdir()}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "empty")}
        variables |= {"http_proxy": address, "https_proxy": address, "no_proxy": ""}
        script = f"from metalearn.model.pretrained import *; find_model('{shared}', None)"
        subprocess.run([sys.executable, "-c", script], env=os.environ | variables, check=True)
        server.shutdown()
    assert list(tmp_path.glob(f"empty/*/snapshots/{commit}/model.safetensors"))


def test_lora_has_its_own_rates_and_renames_no_other_stage():
    full, lora = (SupervisedSettings(lora=on).for_width(384) for on in (False, True))
    assert "lora" not in full.identity() and lora.identity()["lora"] == {"rank": 16, "alpha": 32}
    assert lora.lr == pytest.approx(10 * full.lr)
    assert lora.lr * lora.reasoning_lr_factor == pytest.approx(full.lr * full.reasoning_lr_factor)
