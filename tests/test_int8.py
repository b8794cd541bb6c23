"""Scoring in int8, against stock fp32."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import metalearn
from benchmarks.close_calls import stock_logits
from metalearn.config.settings import Lengths
from metalearn.engine import scoring
from metalearn.engine.close_calls import try_int8
from metalearn.engine.world import World
from metalearn.evaluation.frozen import FrozenModel
from metalearn.model.kernels import int8
from metalearn.tasks.nli import NLI
from metalearn.tasks.tokenising import store_of_texts
from tests.tiny import SAMPLE

needs_int8 = pytest.mark.skipif(not int8.has_fast_int8(), reason="this CPU does not use int8")
ALONE = World(torch.device("cpu"), alone=True)


@pytest.fixture
def on_tiny_models(monkeypatch):
    """Lets int8 run where it saves nothing, as on a CPU without bf16."""
    monkeypatch.setattr(int8, "_BREAK_EVEN_WIDTH", 1)
    monkeypatch.setattr(int8, "_FP32_CHANNELS", 1)
    monkeypatch.setattr(scoring, "_ROWS_TO_SAVE", 1)
    monkeypatch.setattr(scoring, "_TOKENS_TO_SAVE", 1)
    monkeypatch.setattr("metalearn.engine.close_calls._EXPECTED_GROWTH", 0)
    monkeypatch.setattr("metalearn.engine.world._has_bf16", lambda _: False)


@pytest.fixture
def int8_rows(monkeypatch):
    """The number of rows in each input that was tried in int8."""
    counts = []

    def counting(rows, *others):
        counts.append(len(rows))
        return try_int8(rows, *others)

    monkeypatch.setattr(scoring, "try_int8", counting)
    return counts


def random_pairs(count):
    words, rng = (SAMPLE / "en.dev.tsv").read_text().split(), np.random.default_rng(0)
    return [
        tuple(" ".join(rng.choice(words, rng.integers(2, 9))) for _ in range(2))
        for _ in range(count)
    ]


@needs_int8
@pytest.mark.parametrize("inputs", ["usual", "outliers", "aligned", "constant"])
def test_an_int8_layer_is_near_fp32(inputs):
    torch.manual_seed(0)
    linear, tokens = nn.Linear(256, 256).requires_grad_(False), torch.randn(2, 4, 64, 256)
    if inputs == "outliers":  # as in XLM-R: a few wild channels, and a large mean in others
        tokens[..., :8] *= 200
        linear.weight[:, :8] /= 200
        tokens[..., 8:64] += 50
    elif inputs == "aligned":  # the largest products side by side, which saturate without VNNI
        linear.weight.fill_(0.05)
        tokens = tokens.sign()
    elif inputs == "constant":
        linear.weight[:, 0] = linear.weight[0] = 0
        tokens[0] = 1
    layer = int8.Int8Linear(linear)
    layer(tokens[0])
    expected = linear(tokens[1])
    assert (
        0
        < (layer(tokens[1]) - expected).norm()
        < 0.025 * (expected - expected.mean(1, True)).norm()
    )


@pytest.mark.parametrize(
    ("has", "is_used"),
    [
        (["avx2"], True),
        (["avx2", "avx512_f", "avx512_vnni"], True),
        (["avx2", "avx512_f"], False),
        (["neon", "i8mm"], False),
    ],
)
@needs_int8
def test_which_cpus_use_int8(monkeypatch, has, is_used):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(has, True))
    assert int8.has_fast_int8.__wrapped__() == is_used
    monkeypatch.setattr(int8._Product, "__call__", lambda *_: torch.zeros(1))
    assert not int8.has_fast_int8.__wrapped__()


@pytest.mark.parametrize(
    ("noise", "most_in_int8", "most_in_fp32"), [(0.02, 4000, 800), (1, 32, 4000)]
)
def test_the_models_own_error_decides_what_runs_in_fp32(noise, most_in_int8, most_in_fp32):
    rng = np.random.default_rng(0)
    exact = 2 * rng.normal(size=(4000, 3))
    rough, ran = exact + noise * rng.normal(size=exact.shape), {"int8": [], "fp32": []}

    def run(name, logits):
        return lambda rows: ran[name].extend(rows) or logits[rows]

    logits = try_int8(rng.permutation(4000), run("int8", rough), run("fp32", exact), 0.35)
    assert (rough.argmax(1) != exact.argmax(1)).any()
    assert (logits.argmax(1) == exact.argmax(1)).all()
    assert len(ran["int8"]) <= most_in_int8
    assert len(set(ran["fp32"])) == len(ran["fp32"]) <= most_in_fp32


def test_errors_that_the_trial_missed_end_int8():
    rng = np.random.default_rng(0)
    exact, in_int8 = 2 * rng.normal(size=(4000, 3)), []
    rough = exact + rng.normal(size=exact.shape) * (np.arange(4000) >= 32)[:, None]
    logits = try_int8(
        np.arange(4000), lambda rows: in_int8.extend(rows) or rough[rows], exact.__getitem__, 0.35
    )
    assert (logits.argmax(1) == exact.argmax(1)).all()
    assert 32 < len(in_int8) < 300


@needs_int8
@pytest.mark.usefixtures("on_tiny_models")
@pytest.mark.parametrize("model_type", ["xlm-roberta", "modernbert", "deberta-v2", "llama"])
def test_int8_predicts_as_stock_fp32(base, tiny, model_type, int8_rows):
    settings = {"model": str(tiny(model_type)), "precision": "auto", "target": "nli-en"}
    train = {"tasks": ["nli-en"], "steps": 2, "eval_every": 1}
    (stage,) = metalearn.run(base | settings | {"train": train})["stages"]
    assert int8_rows == [90] * 3  # dev after each step, and in the final scores
    folder, pairs = Path(stage["dir"], "model"), random_pairs(400)
    expected, store = stock_logits(folder, pairs), store_of_texts(folder, Lengths(), pairs)
    model = FrozenModel(folder, ALONE, "auto")
    logits = model.outputs(store, NLI())
    assert (logits.argmax(1) == expected.argmax(1)).all()
    assert 1e-4 < np.abs(logits - expected).max() < 0.3 * expected.std()
    assert model.rows_run[torch.float32] < model.rows_run[torch.int8] == len(pairs)


@needs_int8
@pytest.mark.usefixtures("on_tiny_models")
def test_int8_is_only_for_predictions_that_can_be_checked(tiny, monkeypatch, int8_rows):
    pairs = random_pairs(200)
    texts, labels = [first for first, _ in pairs], ["yes", "no"] * 100
    fitted = {
        one: metalearn.fit(texts[:20], labels[:20], model=tiny(), adapt="ridge", precision=one)
        for one in ("auto", "fp32")
    }
    exact = [one["prediction"] for one in fitted["fp32"].predict(texts)]
    assert not int8_rows
    assert [one["prediction"] for one in fitted["auto"].predict(texts)] == exact
    assert int8_rows == [200]
    monkeypatch.setattr(scoring, "_ROWS_TO_SAVE", 160)
    list(fitted["auto"].predict(texts))
    assert int8_rows == [200]
