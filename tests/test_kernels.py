"""Other routes to the same result: accumulation, recomputation and the GPU's kernels. They use any GPU."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import metalearn
from metalearn.config.experiment import load_experiment
from metalearn.engine import memory
from metalearn.engine.learner import Learner
from metalearn.engine.world import joined_world
from metalearn.errors import UserError
from metalearn.experiments.prepare import Preparer
from metalearn.experiments.recipe import recipes
from metalearn.experiments.training import assemble
from metalearn.model import bucketed, packed, varlen
from metalearn.model.network import Network
from metalearn.model.stock import load_stock
from tests.helpers import AUXILIARY, OPTIMISER, assert_same_weights, metrics, weights
from tests.test_model import LABELS
from tests.test_model import packed as batch_of

GPU = torch.cuda.is_available()
METHODS = {
    "supervised": {"tasks": ["drop-en", "nli-en", "qa-fa"], "batch_size": 7},
    "reptile": {"tasks": ["drop-en", "nli-en", "qa-fa"], "method": "reptile", "shot": 2, "temperature": 99},
    "protonet": {"tasks": AUXILIARY, "method": "protonet", "shot": 2},
}


def settings_for(base, method):
    train = OPTIMISER | METHODS[method] | {"steps": 3, "reasoning_lr_factor": 1}
    return base | {"train": train, "drop_max_length": 64, "max_rows": {"dev": 8, "test": 8, "train": 60}}


def assert_no_difference(settings, changes, tolerance):
    expected, actual = (
        metalearn.run(settings | one)["stages"][0] for one in ({}, changes | {"out": settings["out"] + "2"})
    )
    assert actual["name"] == expected["name"]
    assert_same_weights(weights(actual), weights(expected), tolerance)
    assert [one["loss"] for one in metrics(actual)] == pytest.approx(
        [one["loss"] for one in metrics(expected)], abs=1e-5
    )


@pytest.mark.parametrize("method", ["supervised", "reptile"])
def test_accumulation_changes_nothing(base, method, monkeypatch):
    sizes, forward = [], Learner.forward
    monkeypatch.setattr(
        Learner, "forward", lambda self, examples, *at: sizes.append(len(examples)) or forward(self, examples, *at)
    )
    assert_no_difference(settings_for(base, method), {"memory": {"micro_batches": 3}}, 1e-5)
    assert sizes[0] >= 4 and max(sizes[len(sizes) // 4 :]) <= 3


@pytest.mark.parametrize(
    ("method", "model_type"), [("reptile", "bert"), ("protonet", "xlm-roberta"), ("protonet", "electra")]
)
def test_recomputation_changes_nothing_even_with_dropout(base, tiny, method, model_type):
    settings = settings_for(base, method) | {"model": str(tiny(model_type)), "dropout": 0.1}
    assert_no_difference(settings, {"memory": {"recompute": True}}, 1e-5 * GPU)


@pytest.fixture
def method_of():
    def made(settings):
        experiment = load_experiment(settings)
        stage = Preparer(experiment).stage(recipes(experiment, "test")[0])
        with joined_world() as world, assemble(stage, experiment.runtime(), world) as training:
            return training.method

    return made


@pytest.mark.parametrize("model_type", ["xlm-roberta", "electra"])
def test_recomputation_starts_by_itself_and_keeps_far_less(base, tiny, method_of, monkeypatch, model_type):
    def bytes_kept(share_of_memory):
        monkeypatch.setattr(memory, "_SHARE_OF_MEMORY", share_of_memory)
        method, kept = method_of(settings_for(base, "protonet") | {"model": str(tiny(model_type))}), []
        with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.nbytes) or one, lambda one: one):
            method.learner.forward(np.arange(60), 0)
        return sum(kept)

    assert bytes_kept(1e-9) < bytes_kept(0.25) / 2


class NoReading(TorchFunctionMode):
    """Fails on whatever would make the host wait for a device's values."""

    WAITING = (
        "item",
        "tolist",
        "numpy",
        "cpu",
        "nonzero",
        "unique",
        "masked_select",
        "__bool__",
        "__int__",
        "__float__",
    )

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function.__name__ not in self.WAITING
        if function.__name__ in ("__getitem__", "__setitem__"):
            indexes = arguments[1] if isinstance(arguments[1], tuple) else [arguments[1]]
            assert not any(
                isinstance(one, np.ndarray | list) or getattr(one, "dtype", 0) == torch.bool for one in indexes
            )
        return function(*arguments, **options or {})


@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_device(base, method_of, method):
    method = method_of(settings_for(base, method))
    method.take_step(0)
    if GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        with NoReading():
            method.step(1)
            method.look_ahead(2)
    finally:
        if GPU:
            torch.cuda.set_sync_debug_mode("default")
    with NoReading(), pytest.raises(AssertionError):
        method.learner.take_totals()


@pytest.mark.parametrize("method", ["supervised", "protonet"])
def test_the_next_batch_is_staged_before_its_step(base, method_of, method, monkeypatch):
    method = method_of(settings_for(base, method))
    method.take_step(0)
    monkeypatch.setattr(packed, "_stage", None)
    method.step(1)
    with pytest.raises(TypeError):
        method.step(2)


def attention_by_sequence(query, key, value, query_edges, key_edges, *_):
    """What FlashAttention's kernel computes, for a CPU."""
    spans = zip(itertools.pairwise(query_edges.tolist()), itertools.pairwise(key_edges.tolist()), strict=True)
    parts = [(query[slice(*own)], key[slice(*others)], value[slice(*others)]) for own, others in spans]
    attend = torch.nn.functional.scaled_dot_product_attention
    return [torch.cat([attend(*(one.transpose(0, 1) for one in part)).transpose(0, 1) for part in parts])]


@pytest.mark.parametrize("kernels", ["varlen", "compiled", *["graphs"] * GPU])
def test_other_kernels_give_the_packed_outputs_and_gradients(tiny, monkeypatch, kernels):
    stock, device = load_stock(tiny(), LABELS, 0.0, seed=0, heads=["span"]), "cuda" if GPU else "cpu"
    dtype, tolerance = (torch.bfloat16, 0.05) if GPU and kernels == "varlen" else (torch.float32, 1e-4)
    if GPU and kernels == "varlen":  # the kernel needs a head's size to be a multiple of 8
        stock.config.update({"hidden_size": 48})
        stock = type(stock)(stock.config)
        stock.qa_outputs = torch.nn.Linear(48, 2)
    if not GPU:
        monkeypatch.setattr(varlen, "flash_attention", attention_by_sequence)
        whole_graph = torch.compile(bucketed._encode, backend="aot_eager", fullgraph=True)
        monkeypatch.setattr(bucketed, "_compiled", lambda _: whole_graph)
    ours, theirs = (Network(copy.deepcopy(stock), np.arange(31)).to(device, dtype).train() for _ in range(2))
    ours.kernels, random = kernels, np.random.default_rng(0)
    for head in ("classifier", "span") * 2:  # a graph is replayed from its third call on
        batch, results = (
            batch_of([random.integers(31, size=length) for length in random.permutation([30, 3, 19, 9])]),
            [],
        )
        for network in (ours, theirs):
            embeddings, logits = network(batch, head)
            loss = embeddings.square().mean() + logits.clamp(min=-9).mean()
            gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
            results.append((logits, torch.cat([gradient.flatten() for gradient in gradients])))
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def test_the_call_to_flash_attention_fits_its_schema_and_has_a_gradient():
    plans = varlen.plan_varlen(np.array([5, 2, 9]), 4, torch.device("meta"))
    for attend, queries in zip(plans, (16, 3), strict=True):
        query, key = (
            torch.empty(n, 64, device="meta", dtype=torch.bfloat16, requires_grad=True) for n in (queries, 16)
        )
        context = attend(query, key, key, torch.nn.Dropout(0.1))
        assert context.shape == query.shape and context.grad_fn is not None


def test_buckets_are_few_and_waste_little():
    assert all(count <= bucketed.bucket(count) < 1.25 * count for count in range(1, 2000))
    assert len({bucketed.bucket(count) for count in range(1, 257)}) == 28


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("supervised", {"kernels": "compiled", "parallel": {"ranks": 2}}, "cannot run under ZeRO"),
        ("maml", {"kernels": "graphs"}, "needs kernels=packed"),
        ("supervised", {"kernels": "varlen"}, "needs a GPU and bf16"),
    ],
)
def test_kernels_that_cannot_work_are_refused(base, method_of, method, changes, message):
    with pytest.raises(UserError, match=message):
        method_of(base | changes | {"train": {"method": method, "tasks": ["nli-en"]}})


@pytest.mark.skipif(GPU or not torch.cpu._is_avx512_bf16_supported(), reason="needs a CPU with bf16")
def test_prepacked_scoring_gives_what_the_plain_modules_give(tiny):
    network, batch = Network(load_stock(tiny(), LABELS, 0.0, seed=0)).eval(), batch_of([[0, 5, 6, 7, 2], [0, 9, 2]])
    prepacked = network.skeleton().with_weights(network.weights(), torch.bfloat16, torch.device("cpu"))
    assert not any(isinstance(module, torch.nn.Linear) for module in prepacked.stock.base_model.encoder.modules())
    torch.testing.assert_close(prepacked(batch), network(batch), atol=0.05, rtol=0)
