"""Any other model, through its own forward pass on a batch padded to its longest sequence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.model.transfer import to_device


def classify_padded(hf_model: Any, output_layer: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """What enters the output layer, and the logits."""
    seen: list[Tensor] = []
    with output_layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        logits = _logits(hf_model, batch)
    if seen[-1].ndim == 2:
        return seen[-1], logits
    # A decoder scores every token, and keeps the last that is not padding.
    is_text = _padded(hf_model, batch, batch.ids != padding_token(hf_model.config), False)
    last = (is_text * np.arange(is_text.shape[1])).argmax(1)
    return seen[-1][torch.arange(len(last)), to_device(last, logits.device)], logits


def _logits(hf_model: Any, batch: Batch) -> Tensor:
    if not (hf_model.config.is_encoder_decoder and hasattr(hf_model, "classification_head")):
        return hf_model(**_inputs(hf_model, batch)).logits
    # Their own pass refuses a batch that mixes texts and pairs, or has a text with "</s>" in it.
    places = np.arange(len(batch.ids)) * (batch.ids == hf_model.config.eos_token_id)
    ends = np.maximum.reduceat(places, batch.starts)
    states = padded_last_states(hf_model.base_model, batch)
    return hf_model.classification_head(states[to_device(ends, states.device)])


def padded_states(encoder: Any, batch: Batch) -> list[Tensor]:
    outputs = encoder(**_inputs(encoder, batch), output_hidden_states=True)
    layers = outputs.get("hidden_states") or outputs.decoder_hidden_states
    return [_unpadded(encoder, batch, states) for states in layers]


def padded_last_states(encoder: Any, batch: Batch) -> Tensor:
    return _unpadded(encoder, batch, encoder(**_inputs(encoder, batch)).last_hidden_state)


def pad_tokens(values: Tensor, lengths: np.ndarray, filler: float) -> Tensor:
    """From [token, ...] to [sequence, place, ...]."""
    return nn.utils.rnn.pad_sequence(
        list(values.split(lengths.tolist())), batch_first=True, padding_value=filler
    )


def padding_token(config: Any) -> int:
    return max(getattr(config, "pad_token_id", None) or 0, 0)


def _real_places(model: Any, batch: Batch) -> np.ndarray:
    real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
    if getattr(model.config, "summary_type", None) == "last":
        return real[:, ::-1]  # its head reads the last position, so pad on the left
    return real


def _padded(model: Any, batch: Batch, values: np.ndarray, filler: int) -> np.ndarray:
    real = _real_places(model, batch)
    padded = np.full(real.shape, filler)
    padded[real] = values
    return padded


def _unpadded(model: Any, batch: Batch, states: Tensor) -> Tensor:
    real = _real_places(model, batch)
    places = to_device(np.flatnonzero(real), states.device)
    return states[:, : real.shape[1]].flatten(0, 1).index_select(0, places)


def set_recomputation(model: Any, recompute: bool) -> None:
    if not recompute and model.is_activation_checkpointing:
        model.activation_checkpointing_disable()
    elif (
        recompute
        and model.supports_gradient_checkpointing
        and not model.is_activation_checkpointing
    ):
        model.activation_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
        # Its hooks would pile up, and only reentrant checkpointing needs them.
        model.disable_input_require_grads()


def _inputs(model: Any, batch: Batch) -> dict[str, Any]:
    set_recomputation(model, batch.recompute)

    def pad(values: np.ndarray, filler: int) -> Tensor:
        return to_device(_padded(model, batch, values, filler), model.device)

    inputs: dict[str, Any] = {
        "input_ids": pad(batch.ids, padding_token(model.config)),
        "attention_mask": pad(np.ones(1), 0),
    }
    if batch.types.any():
        inputs["token_type_ids"] = pad(batch.types, 0)
    if hasattr(model, "_shift_right"):  # T5, which unlike BART does not do this itself
        inputs["decoder_input_ids"] = model._shift_right(inputs["input_ids"])
    if getattr(model.config, "use_cache", False):  # it would keep keys and values for generating
        inputs["use_cache"] = False
    return inputs
