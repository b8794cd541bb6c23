import copy
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from metalearn.data.corpus import Batch
from metalearn.errors import UserError
from metalearn.model.description import Head
from metalearn.model.kernels.dropout import Dropout
from metalearn.model.loading import load_model
from metalearn.model.network import Network
from metalearn.model.pretrained import find_model
from metalearn.model.vocabulary import keep_only_tokens
from tests.reference import LABELS

# Token 1 is padding, which a text may hold too.
SEQUENCES = st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=40), min_size=1, max_size=9)


HEADS = [Head(type="classifier", labels=LABELS)]


def network_of(hf_model, heads=HEADS):
    keep_only_tokens(hf_model, np.arange(31))
    return Network(hf_model, heads).train()


def test_no_code_is_fetched_from_the_hub(tiny):
    assert not load_model(tiny(), HEADS, 0.0, seed=0).use_kernels


def packed(sequences):
    ids, zeros = np.concatenate(sequences), np.zeros(len(sequences), int)
    return Batch(
        ids, np.zeros_like(ids), np.array([len(sequence) for sequence in sequences]), zeros
    )


@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert"])
@pytest.mark.parametrize(
    "dropout", [0.0, 1e-9]
)  # too small to drop anything, it takes the attention with dropout
@settings(max_examples=15, deadline=None, derandomize=True)
@given(sequences=SEQUENCES)
def test_a_packed_batch_gives_what_each_sequence_gives_alone(tiny, model_type, dropout, sequences):
    hf_model = load_model(tiny(model_type), HEADS, dropout, seed=0)
    network = network_of(copy.deepcopy(hf_model))
    expected = torch.cat([hf_model(torch.tensor([sequence])).logits for sequence in sequences])
    _, actual = network(packed(sequences))
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    for logits in (actual, expected):
        logits.square().mean().backward()
    for ours, theirs in zip(network.parameters(), hf_model.parameters(), strict=True):
        rows = 31 if ours.shape != theirs.shape else None
        torch.testing.assert_close(ours.grad[:rows], theirs.grad[:rows], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_is_unbiased_independent_and_seeded(dtype):
    dropout, ones = Dropout(0.1), torch.ones(1000, 1001, dtype=dtype, requires_grad=True)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    dropped = (first == 0).flatten().double()
    assert dropped.mean() == pytest.approx(0.1, abs=0.001)
    assert first.max().item() == pytest.approx(1 / 0.9, abs=0.002)
    for other in (dropped.roll(1), dropped.roll(4), (second == 0).flatten()):
        assert (dropped * other).mean() == pytest.approx(0.01, abs=0.0005)
    assert torch.equal(torch.autograd.grad(first.sum(), ones)[0], first)
    assert torch.equal(dropout.eval()(ones), ones)


@pytest.mark.parametrize("model_type", ["xlm-roberta", "bert"])
def test_every_dropout_of_the_stock_model_is_applied_at_the_set_rate(tiny, model_type):
    network = network_of(load_model(tiny(model_type), HEADS, 0.25))
    dropouts, called = (
        {module for module in network.modules() if isinstance(module, torch.nn.Dropout)},
        set(),
    )
    for module in dropouts:
        module.register_forward_hook(lambda module, *_: called.add(module))
    network(packed([[0, 5, 6, 2], [0, 7, 2]]))
    assert called == dropouts
    assert [module.p for module in dropouts] == [0.25] * 8


def test_a_head_with_its_labels_in_another_order_keeps_its_meaning(tiny, tmp_path):
    original = load_model(
        tiny(), [Head(type="classifier", labels=["CONTRADICTION", "ENTAILMENT", "NEUTRAL"])]
    )
    original.save_pretrained(tmp_path)
    ids = torch.tensor([[0, 9, 8, 2]])
    torch.testing.assert_close(
        load_model(tmp_path, HEADS, 0.0, seed=1)(ids).logits, original(ids).logits[:, [1, 2, 0]]
    )


def test_pickled_weights_are_refused(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickled ones are never loaded"):
        find_model(str(folder), tmp_path)


def test_weights_that_do_not_fit_are_not_replaced_by_random_ones(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 24}))
    with pytest.raises(UserError, match="do not fit"):
        load_model(folder, HEADS, 0.0, seed=0)
