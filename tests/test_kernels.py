"""Other routes to the same result: accumulation, recomputation and the GPU's kernels.

They use any GPU.
"""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from torch.overrides import TorchFunctionMode
from transformers import XLMRobertaConfig

import metalearn
from metalearn.config.experiment import load_experiment
from metalearn.engine import memory
from metalearn.engine.learner import Learner
from metalearn.engine.world import joined_world
from metalearn.errors import UserError
from metalearn.model.copies import for_scoring
from metalearn.model.description import Head
from metalearn.model.kernels import choice, graphs, packed, varlen
from metalearn.model.kernels.attention import ScoreRules, positions_in_sequence
from metalearn.model.loading import load_model
from metalearn.model.network import Network
from metalearn.runs.prepare import Preparer
from metalearn.training.assemble import assemble
from metalearn.training.recipe import recipes
from tests.helpers import AUXILIARY, OPTIMISER, assert_same_weights, metrics, starts, weights
from tests.test_model import HEADS, SEQUENCES, network_of
from tests.test_model import packed as batch_of

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
METHODS = {
    "supervised": {"tasks": ["drop-en", "nli-en", "qa-fa"], "batch_size": 7},
    "reptile": {
        "tasks": ["drop-en", "nli-en", "qa-fa"],
        "method": "reptile",
        "shot": 2,
        "temperature": 99,
    },
    "protonet": {"tasks": AUXILIARY, "method": "protonet", "shot": 2},
}


def settings_for(base, method):
    train = OPTIMISER | METHODS[method] | {"steps": 3, "reasoning_lr_factor": 1}
    return base | {
        "train": train,
        "drop_max_length": 64,
        "max_rows": {"dev": 8, "test": 8, "train": 60},
    }


def assert_no_difference(settings, changes, tolerance):
    expected, actual = (
        metalearn.run(settings | one)["stages"][0]
        for one in ({}, changes | {"out": settings["out"] + "2"})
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
        Learner,
        "forward",
        lambda self, examples, *at: sizes.append(len(examples)) or forward(self, examples, *at),
    )
    assert_no_difference(settings_for(base, method), {"memory": {"micro_batches": 3}}, 1e-5)
    assert sizes[0] >= 4 and max(sizes[len(sizes) // 4 :]) <= 3


@pytest.mark.parametrize(
    ("method", "model_type"),
    [("reptile", "bert"), ("protonet", "xlm-roberta"), ("protonet", "modernbert")],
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


@pytest.mark.parametrize("model_type", ["xlm-roberta", "modernbert", "megatron-bert"])
def test_recomputation_starts_by_itself_and_keeps_far_less(
    base, tiny, method_of, monkeypatch, model_type
):
    def bytes_kept(share_of_memory):
        monkeypatch.setattr(memory, "_SHARE_OF_MEMORY", share_of_memory)
        method, kept = (
            method_of(settings_for(base, "protonet") | {"model": str(tiny(model_type))}),
            [],
        )
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one: kept.append(one.nbytes) or one, lambda one: one
        ):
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
                isinstance(one, np.ndarray | list) or getattr(one, "dtype", 0) == torch.bool
                for one in indexes
            )
        return function(*arguments, **options or {})


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", *["bf16"] * GPU])
def test_a_step_never_waits_for_the_device(base, method_of, method, precision):
    method = method_of(settings_for(base, method) | {"precision": precision, "kernels": "auto"})
    method.engine._on_cpu = False  # on a CPU, the update looks at the gradient
    for step in range(3):  # capturing a new shape does wait
        method.take_step(step)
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
def test_the_next_batch_is_prefetched_before_its_step(base, method_of, method, monkeypatch):
    method = method_of(settings_for(base, method) | {"kernels": "packed"})
    method.take_step(0)
    monkeypatch.setattr(packed, "pack_inputs", None)
    method.step(1)
    with pytest.raises(TypeError):
        method.step(2)


def attention_under_a_mask(by_head, edges, _longest, _dropout, scale, rules):
    """What FlashAttention's kernel computes, in any precision and on any device."""
    query, key, value = (tokens.transpose(0, 1) for tokens in by_head)
    asking, asked = (
        (torch.arange(tokens.shape[1], device=query.device)[:, None] >= bounds).sum(1)
        for tokens, bounds in zip((query, key), edges, strict=True)
    )
    hidden = asking[:, None] != asked
    apart = torch.arange(len(asking), device=query.device)[:, None] - torch.arange(
        len(asked), device=query.device
    )
    if rules.causal:
        hidden |= apart < 0
    if rules.reach is not None:
        hidden |= apart.abs() > rules.reach
    scores = (query @ key.mT * scale).masked_fill(hidden, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(0, 1)


@pytest.fixture
def exact_attention(monkeypatch):
    """Lets varlen and graphs run in fp32, where a fault cannot hide in rounding."""
    monkeypatch.setattr(varlen, "fused_attention", attention_under_a_mask)
    monkeypatch.setattr("metalearn.model.kernels.choice.has_flash_attention", lambda *_: True)


@needs_gpu
@pytest.mark.parametrize("method", METHODS)
def test_training_through_graphs_changes_nothing(base, exact_attention, method):
    settings = settings_for(base, method) | {"kernels": "packed"}
    assert_no_difference(settings, {"kernels": "graphs", "memory": {"micro_batches": 2}}, 1e-5)


def attention_across_sequences(by_head, edges, *rest):
    return attention_under_a_mask(by_head, [bounds[[0, -1]] for bounds in edges], *rest)


def attention_with_no_gradient_for_keys(by_head, *rest):
    query, key, value = by_head
    return attention_under_a_mask([query, key.detach(), value], *rest)


def attention_that_fails(*_):
    raise RuntimeError("no kernel image is available")


def attention_that_fails_with_dropout(by_head, edges, longest, dropout, *rest):
    context = attention_under_a_mask(by_head, edges, longest, dropout, *rest)
    return context * torch.nan if dropout else context


def attention_that_cannot_be_captured(by_head, *rest):
    by_head[0].sum().item()
    return attention_under_a_mask(by_head, *rest)


@pytest.mark.parametrize(
    ("attention", "chosen", "reason"),
    [
        (attention_under_a_mask, "graphs" if GPU else "varlen", ""),
        (attention_that_cannot_be_captured, "varlen", "graphs is not used"),
        (attention_across_sequences, "packed", "varlen is not used: its states differ"),
        (attention_with_no_gradient_for_keys, "packed", "varlen is not used: its gradients differ"),
        (attention_that_fails, "packed", "varlen is not used: RuntimeError: no kernel image"),
        (attention_that_fails_with_dropout, "packed", "varlen is not used: with dropout"),
    ],
)
def test_auto_takes_the_fastest_kernels_that_agree_with_transformers(
    base, exact_attention, monkeypatch, caplog, attention, chosen, reason
):
    monkeypatch.setattr(varlen, "fused_attention", attention)
    monkeypatch.setattr(choice, "_fault", choice._fault.__wrapped__)
    settings = settings_for(base, "protonet") | {"dropout": 0.1}
    (stage,) = metalearn.run(settings)["stages"]
    assert starts(stage)[0]["kernels"] == chosen and reason in caplog.text


def test_a_device_on_which_packing_is_wrong_gets_transformers_own_pass(tiny, monkeypatch, caplog):
    faults = {"packed": "its states differ"}
    monkeypatch.setattr(choice, "_fault", lambda kernels, *_: faults.get(kernels))
    config, device = load_model(tiny(), HEADS).config, torch.device("meta")
    assert choice.choose_kernels("auto", config, device, torch.float32, bool) == "padded"
    assert "packed is not used: its states differ" in caplog.text


def test_padding_changes_nothing_and_is_recorded(base):
    settings = settings_for(base, "reptile")
    assert_no_difference(settings, {"kernels": "padded"}, 1e-5)
    (stage,) = metalearn.run(settings | {"out": settings["out"] + "2"})["stages"]
    assert starts(stage)[0]["kernels"] == "padded"


def test_ranks_fall_back_together(tiny, exact_attention):
    config, device = load_model(tiny(), HEADS).config, torch.device(DEVICE)
    answers = iter([False, True, False])  # all have FlashAttention, and it is wrong on another rank
    chosen = choice.choose_kernels("auto", config, device, torch.float32, lambda _: next(answers))
    assert chosen == "packed"


@needs_gpu
@pytest.mark.parametrize("width", [384, 768, 1024])
def test_the_real_kernels_pass_their_check(width):
    config = XLMRobertaConfig(hidden_size=width, num_attention_heads=width // 64)
    device = torch.device("cuda", 0)
    assert choice.choose_kernels("auto", config, device, torch.bfloat16, bool, True) == "graphs"


def network_with(tiny, kernels, dtype=torch.float32, dropout=0.0):
    heads = [*HEADS, Head(type="span")]
    network = network_of(load_model(tiny(), heads, dropout), heads)
    network.backbone.kernels = kernels
    return network.to(DEVICE, dtype).train()


def random_batch(random, lengths):
    return batch_of([random.integers(31, size=length) for length in lengths])


def outputs_and_gradients(network, head, *batches):
    outputs = [network(batch, head) for batch in batches]
    loss = sum(
        embeddings.square().mean() + logits.clamp(min=-9).mean() for embeddings, logits in outputs
    )
    gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
    return [logits for _, logits in outputs], torch.cat(
        [gradient.flatten() for gradient in gradients]
    ).float()


@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [("varlen", "float32")]
    + [("graphs", "float32"), ("varlen", "bfloat16"), ("graphs", "bfloat16")] * GPU,
)
def test_other_kernels_give_the_packed_outputs_and_gradients(
    tiny, monkeypatch, request, kernels, dtype
):
    if dtype == "float32":
        request.getfixturevalue("exact_attention")
    ours, theirs = network_with(tiny, kernels, getattr(torch, dtype)), network_with(tiny, "packed")
    random, tolerance = np.random.default_rng(0), 1e-4 if dtype == "float32" else 0.1
    shapes = [
        [30, 3, 19, 9],
        [9, 19, 3, 30],
        [200, 1, 140],
        [20, 10, 14, 15],
    ]
    for lengths, head in itertools.product(shapes, ("classifier", "span")):
        batch = random_batch(random, lengths)
        results = (outputs_and_gradients(network, head, batch) for network in (ours, theirs))
        torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@settings(max_examples=15, deadline=None, derandomize=True, phases=[Phase.generate])
@given(sequences=SEQUENCES)
def test_filling_a_batch_up_for_a_graph_changes_nothing(tiny, sequences):
    network, batch = network_with(tiny, "packed"), batch_of(sequences)
    filled = graphs.filled_up(batch, 1)
    assert (
        len(filled.ids) == filled.lengths.sum()
        and len(filled.ids) % 64 == 0
        and filled.lengths.min() > 0
    )
    torch.testing.assert_close(
        network(filled)[1][: len(sequences)], network(batch)[1], atol=1e-5, rtol=0
    )


@needs_gpu
def test_two_passes_before_one_backward_do_not_share_a_graph(tiny, exact_attention):
    random, networks = (
        np.random.default_rng(0),
        [network_with(tiny, kernels) for kernels in ("graphs", "packed")],
    )
    batches = [random_batch(random, lengths) for lengths in ([9, 20], [20, 9], [90, 20])]
    networks[0](batches[0])  # and one that is dropped holds none back
    assert not networks[0].backbone._graphed.awaiting_backward
    results = (outputs_and_gradients(network, "classifier", *batches) for network in networks)
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@needs_gpu
def test_dropout_in_a_graph_follows_the_seed_alone(tiny, monkeypatch):
    dtype, batch = torch.bfloat16, random_batch(np.random.default_rng(0), [30, 3, 19])

    def seeded(network, seed):
        torch.manual_seed(seed)
        return outputs_and_gradients(network, "classifier", batch)

    network = network_with(tiny, "graphs", dtype, dropout=0.3)
    at_capture, other, replayed = (seeded(network, seed) for seed in (1, 2, 1))
    monkeypatch.setattr("metalearn.model.kernels.recorder._SHARE_OF_MEMORY", 0)
    with_no_room = network_with(tiny, "graphs", dtype, dropout=0.3)
    torch.testing.assert_close(replayed, at_capture)
    torch.testing.assert_close(seeded(with_no_room, 1), at_capture)
    assert not with_no_room.backbone._graphed._captures and not torch.allclose(
        other[1], at_capture[1], atol=0.01
    )


@needs_gpu
@pytest.mark.parametrize("first_only", [False, True])
def test_attention_drops_at_its_rate_and_its_gradient_has_the_same_mask(first_only):
    """With equal scores and one-hot values, the context is the mask.

    The gradient then shows the mask too.
    """
    lengths = np.array([64, 7, 50, 33] * 8)
    attend = varlen.plan_varlen(lengths, 4, torch.device(DEVICE))[first_only]
    value = (
        torch.eye(64)
        .to(DEVICE, torch.bfloat16)[positions_in_sequence(lengths)]
        .repeat(1, 4)
        .requires_grad_()
    )
    query = torch.zeros_like(value[: len(lengths) if first_only else None])
    context = attend(query, torch.zeros_like(value), value, torch.nn.Dropout(0.25))
    queries = np.ones_like(lengths) if first_only else lengths
    assert (context > 0).sum().item() / (4 * queries @ lengths) == pytest.approx(0.75, abs=0.03)
    (gradient,) = torch.autograd.grad(context.sum(), value)
    by_sequence = zip(
        context.split(queries.tolist()), gradient.split(lengths.tolist()), strict=True
    )
    for weights_used, weights_in_gradient in by_sequence:
        expected = weights_used.float().sum(0).view(4, 64)[:, : len(weights_in_gradient)]
        torch.testing.assert_close(
            weights_in_gradient[:, ::64].T.float(), expected, atol=0, rtol=0.02
        )


def test_the_call_to_flash_attention_fits_its_schema_and_has_a_gradient():
    plans = varlen.plan_varlen(np.array([5, 2, 9]), 4, torch.device("meta"))
    for attend, queries in zip(plans, (16, 3), strict=True):
        query, key = (
            torch.empty(n, 64, device="meta", dtype=torch.bfloat16, requires_grad=True)
            for n in (queries, 16)
        )
        for rules in (ScoreRules(), ScoreRules(causal=True, reach=3)):
            context = attend(query, key, key, torch.nn.Dropout(0.1), rules)
            assert context.shape == query.shape and context.grad_fn is not None


def test_buckets_are_few_and_waste_little():
    assert all(count <= graphs.bucket(count) < 1.25 * count for count in range(1, 2000))
    assert len({graphs.bucket(count) for count in range(1, 257)}) == 28


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("supervised", {"kernels": "graphs", "parallel": {"ranks": 2}}, "cannot run under ZeRO"),
        ("supervised", {"kernels": "varlen"}, "needs bf16"),
        ("supervised", {"kernels": "graphs"}, "needs bf16"),
    ],
)
def test_kernels_that_cannot_work_are_refused(base, method_of, method, changes, message):
    with pytest.raises(UserError, match=message):
        method_of(base | changes | {"train": {"method": method, "tasks": ["nli-en"]}})


@pytest.mark.skipif(
    GPU or not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs a CPU with bf16"
)
def test_prepacked_scoring_gives_what_the_plain_modules_give(tiny):
    network, batch = (
        Network(load_model(tiny(), HEADS), HEADS).eval(),
        batch_of([[0, 5, 6, 7, 2], [0, 9, 2]]),
    )
    prepacked = for_scoring(network, network.weights(), torch.bfloat16, torch.device("cpu"))
    assert not any(
        isinstance(module, torch.nn.Linear)
        for module in prepacked.hf_model.base_model.encoder.modules()
    )
    torch.testing.assert_close(prepacked(batch), network(batch), atol=0.05, rtol=0)
