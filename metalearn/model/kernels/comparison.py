"""Comparing kernels with transformers' own pass, on two random layers of a model's shape."""

import copy
import json
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
lazy from transformers import AutoConfig, AutoModelForSequenceClassification

from metalearn.config.settings import Kernels
from metalearn.data.corpus import Batch
from metalearn.model.backbone import Backbone
from metalearn.model.heads import Heads
from metalearn.model.kernels.padded import classify_padded, padded_last_states
from metalearn.model.narrow import narrowed

_LENGTHS = (29, 3, 12, 12)
_WORDS, _LAYERS, _WINDOW, _DROPOUT = 64, 2, 8, 0.1
_WIDEST_FEED_FORWARD = 4096  # no kernel of ours depends on it, and a decoder's takes gigabytes
_BY_STAGE = re.compile("label|^task_|name_or_path|architectures|problem_type")
_DROPOUT_RATE = re.compile("dropout|_pdrop$")
# Kernels may be this many times as far from fp32 as transformers is, in the same precision.
_TOLERANCE, _FP32_ROUNDING = 3, 1e-4


def trial_architecture(config: Any, narrow: bool = False) -> str:
    """The trial model's config as JSON. It is the same for all of a model's stages.

    It has one layer of each type, windows that its short texts overflow, and uneven attention.
    """
    whole = json.loads(config.to_json_string(use_diff=False))
    settings = {key: value for key, value in whole.items() if not _BY_STAGE.search(key)}
    settings = narrowed(settings, config) if narrow else settings
    for key, value in settings.items():
        if _DROPOUT_RATE.search(key):
            settings[key] = 0.0
        elif key.endswith("_token_id") and value:
            settings[key] = 1
        elif key in ("sliding_window", "local_attention") and value:
            settings[key] = _WINDOW
        elif key == "layer_types" and value:
            settings[key] = (list(dict.fromkeys(value)) * _LAYERS)[:_LAYERS]
        elif key == "intermediate_size":
            settings[key] = min(value, _WIDEST_FEED_FORWARD)
    names = config.attribute_map
    settings[names.get("num_hidden_layers", "num_hidden_layers")] = _LAYERS
    width = settings[names.get("hidden_size", "hidden_size")]
    return json.dumps(settings | {"vocab_size": _WORDS, "initializer_range": width**-0.5})


def disagreement(
    kernels: Kernels, architecture: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Compare one batch's states and gradients with those of transformers in fp32.

    The states stand for the loss: they decide that of every head.
    """
    exact = _model(architecture, device, dropout=0.0)
    model, batch = copy.deepcopy(exact).to(dtype), _batch()
    backbone = _backbone(model, kernels)
    cases = [(True, True), (False, True)]
    if device.type == "cpu":  # where scoring has its own attention
        cases.append((True, False))
    for classifies, training in cases:
        model.train(training)
        expected = _with_gradient(_padded(exact, batch, classifies), exact)
        stock = expected
        if dtype != torch.float32:
            stock = _with_gradient(_padded(model, batch, classifies), model)
        if classifies:
            pooled = backbone.pooled_states(batch)
            states, _ = Heads(model, []).classify_pooled(pooled, "classifier")
        else:
            states = backbone.last_states(batch)
        ours = _with_gradient(states, model)
        for name in expected:
            ours_off, stock_off = (_error(one[name], expected[name]) for one in (ours, stock))
            if not ours_off <= _TOLERANCE * stock_off + _FP32_ROUNDING:
                return f"its {name} differ from those of transformers by {ours_off:.0%}"
    # Dropout takes other kernels. Their masks are not transformers', so they need only run.
    model = _model(architecture, device, _DROPOUT).to(dtype)
    dropped = _with_gradient(_backbone(model, kernels).last_states(batch), model)
    if not dropped["gradients"].isfinite().all():
        return "with dropout, its gradients are not finite"
    return None


def _model(architecture: str, device: torch.device, dropout: float) -> Any:
    settings = json.loads(architecture)
    settings |= {key: dropout for key in settings if _DROPOUT_RATE.search(key)}
    # Only this device's generator is put back afterwards.
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(0)
    with device:
        config = AutoConfig.for_model(**settings)
        return AutoModelForSequenceClassification.from_config(config, dtype=torch.float32).train()


def _backbone(model: Any, kernels: Kernels) -> Backbone:
    backbone = Backbone(model.base_model)
    backbone.kernels = kernels
    return backbone


def _batch() -> Batch:
    lengths = np.array(_LENGTHS)
    ids = np.random.default_rng(0).integers(_WORDS, size=lengths.sum())
    return Batch(ids, np.zeros_like(ids), lengths, np.zeros_like(lengths))


def _padded(model: Any, batch: Batch, classifies: bool) -> Tensor:
    """The classifier's hidden layer, or every token's last state."""
    if classifies:
        return classify_padded(model, Heads(model, []).output_module("classifier"), batch)[0]
    return padded_last_states(model.base_model, batch)


def _with_gradient(states: Tensor, model: Any) -> dict[str, Tensor]:
    """The states, and the gradient of a loss to which each of their elements matters."""
    loss = states.float().sin().sum()
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return {
        "states": states.detach().float(),
        "gradients": torch.cat([gradient.flatten() for gradient in gradients]).float(),
    }


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
