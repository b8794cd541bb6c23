"""Every architecture that packs gives the outputs and gradients of transformers' own pass."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForSequenceClassification

from metalearn.model.copies import for_scoring
from metalearn.model.kernels import choice, families, interface, length_groups, varlen
from metalearn.model.kernels.attention import ScoreRules
from metalearn.model.network import Network
from tests.test_kernels import attention_under_a_mask
from tests.test_model import HEADS
from tests.test_model import packed as batch_of
from tests.tiny import OWN_SIZES, SIZES

# Several share a bin, and most outrun the windows. Token 1 is padding, which a text may hold too.
TEXTS = [
    *(np.random.default_rng(length).integers(2, 31, length) for length in (9, 37, 1, 20, 4)),
    [5, 1, 7, 1],
]
VARIANTS = {
    "modernbert-cls": {"classifier_pooling": "cls"},
    "llama-both-ways": {"is_causal": False},
    "gpt2-scaled": {"scale_attn_by_inverse_layer_idx": True},
    "deberta-v2-own-keys": {
        "share_att_key": False,
        "norm_rel_ebd": "none",
        "position_buckets": -1,
        "max_relative_positions": 12,
    },
    "deberta-v2-one-term": {"pos_att_type": ["p2c"], "position_biased_input": False},
}
PACKED = sorted({*families.WITH_BERT_LAYERS, *families.THROUGH_INTERFACE} - {*families.BERT_FAMILY})


def model_of(name, **changes):
    model_type = next((one for one in PACKED if name in VARIANTS and name.startswith(one)), name)
    tokens = {"vocab_size": 31, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    settings = SIZES | tokens | OWN_SIZES.get(model_type, {}) | VARIANTS.get(name, {}) | changes
    config = AutoConfig.for_model(model_type, initializer_range=0.3, num_labels=3, **settings)
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(config).eval()


def with_derivatives(model, outputs, second=False):
    weights = list(model.parameters())
    loss = sum(one.sin().mean() for one in outputs)
    found = torch.autograd.grad(loss, weights, create_graph=second, materialize_grads=True)
    if second:
        loss = sum(one.square().sum() for one in found)
        found = torch.autograd.grad(loss, weights, materialize_grads=True)
    derivatives = torch.cat([one.flatten() for one in found])
    return [*outputs, derivatives / derivatives.abs().max().detach().log2().ceil().exp2()]


def alone_in_transformers(model, second=False):
    """The logits and every layer's states, with each text in a pass of its own."""
    passes = [model(torch.tensor(text)[None], output_hidden_states=True) for text in TEXTS]
    layers = zip(*(one.hidden_states for one in passes), strict=True)
    outputs = [torch.cat([one.logits for one in passes]), *(torch.cat(one, 1)[0] for one in layers)]
    return with_derivatives(model, outputs, second)


def in_network(network, second=False):
    batch = batch_of(TEXTS)
    outputs = [network(batch)[1], *network.backbone.all_states(batch)]
    return with_derivatives(network.hf_model, outputs, second)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [*PACKED, *VARIANTS])
def test_a_packed_batch_gives_what_each_text_gives_alone(name, monkeypatch):
    model = model_of(name)
    expected = alone_in_transformers(model)
    network = Network(model, HEADS).eval()
    assert network.backbone.kernels == "packed"
    assert_same(in_network(network), expected)
    network.hf_model.base_model.training = True  # attention in bins, and still no dropout
    assert_same(in_network(network), expected)
    with torch.no_grad():
        assert_same(network(batch_of(TEXTS))[1], expected[0])
    monkeypatch.setattr(varlen, "fused_attention", attention_under_a_mask)
    network.backbone.kernels = "varlen"
    assert_same(in_network(network), expected)


@pytest.mark.parametrize("name", ["deberta-v2", "modernbert", "mpnet", "qwen2"])
@sdpa_kernel(SDPBackend.MATH)
def test_second_derivatives_are_those_of_transformers(name):
    model = model_of(name)
    expected = alone_in_transformers(model, second=True)
    network = Network(model, HEADS).eval()
    model.base_model.training = True
    assert_same(in_network(network, second=True), expected)


@pytest.mark.parametrize("name", ["deberta-v2", "gpt2", "mpnet"])
def test_recomputation_gives_the_same_gradients_with_dropout(name):
    network, results = Network(model_of(name), HEADS).train(), []
    for seed, recompute in [(0, False), (0, True), (1, True)]:
        torch.manual_seed(seed)
        logits = network(replace(batch_of(TEXTS), recompute=recompute))[1]
        results.append(with_derivatives(network, [logits]))
    assert_same(results[0], results[1])
    assert not torch.allclose(results[0][0], results[2][0])


@pytest.mark.parametrize("name", ["deberta-v2", "gpt2", "modernbert", "qwen3"])
def test_scoring_in_bf16(name):
    network, batch = Network(model_of(name), HEADS).eval(), batch_of(TEXTS)
    scoring = for_scoring(network, network.weights(), torch.bfloat16, torch.device("cpu"))
    torch.testing.assert_close(scoring(batch)[1], network(batch)[1], atol=0.2, rtol=0)


def test_attention_that_is_given_a_rate_drops_in_training_alone():
    network = Network(model_of("llama", attention_dropout=0.5), HEADS)
    for training in (True, False):
        first, second = (network.train(training)(batch_of(TEXTS))[1] for _ in range(2))
        assert torch.equal(first, second) != training


def test_gpt2_reads_token_types_if_there_are_any():
    model, batch = model_of("gpt2"), batch_of(TEXTS[:1])
    types = np.arange(len(batch.ids)) // 5
    expected = model(torch.tensor(batch.ids)[None], token_type_ids=torch.tensor(types)[None]).logits
    assert_same(Network(model, HEADS).eval()(replace(batch, types=types))[1], expected)


@pytest.mark.parametrize(
    ("name", "changes", "ignored"),
    [
        ("modernbert", {"local_attention": 128, "num_hidden_layers": 4}, {"reach": None}),
        ("llama", {}, {"causal": False}),
    ],
)
def test_a_model_that_packing_gets_wrong_takes_its_own_pass(
    name, changes, ignored, monkeypatch, caplog
):
    monkeypatch.setattr(interface, "ScoreRules", lambda **rules: ScoreRules(**rules | ignored))
    for cached in ("_agrees", "_fault"):
        monkeypatch.setattr(choice, cached, getattr(choice, cached).__wrapped__)
    assert Network(model_of(name, **changes), HEADS).backbone.kernels == "padded"
    assert "packed is not used: its states differ" in caplog.text


@pytest.mark.parametrize(
    ("name", "chosen"), [("llama", "varlen"), ("modernbert", "packed"), ("mpnet", "packed")]
)
def test_flash_attention_is_checked_even_if_it_is_asked_for(name, chosen, monkeypatch):
    def with_no_window(*arguments):
        return attention_under_a_mask(*arguments[:-1], replace(arguments[-1], reach=None))

    monkeypatch.setattr(varlen, "fused_attention", with_no_window)
    monkeypatch.setattr(choice, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(choice, "_fault", choice._fault.__wrapped__)
    config, cpu = model_of(name).config, torch.device("cpu")
    assert choice.choose_kernels("varlen", config, cpu, torch.float32, bool) == chosen


@pytest.mark.parametrize(
    ("name", "changes"), [("deberta-v2", {"conv_kernel_size": 3}), ("olmo", {})]
)
def test_another_model_trains_in_groups_of_similar_length(name, changes, monkeypatch):
    monkeypatch.setattr(length_groups, "_TOKENS_FOR_A_PASS", 20)
    network, shapes = Network(model_of(name, **changes), HEADS).train(), []
    for module in network.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    expected = in_network(network)
    network.backbone.splits_batches = True
    embedding = network.hf_model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    assert_same(in_network(network), expected)
    assert shapes[:2] == [(4, 9), (2, 37)]
