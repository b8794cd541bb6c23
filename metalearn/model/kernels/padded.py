"""Any other encoder, through its own forward pass on a batch padded to its longest sequence."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.model.transfer import to_device


def classify_padded(hf_model: Any, output_layer: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """What enters the output layer, and the logits."""
    seen: list[Tensor] = []
    with output_layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        logits = hf_model(**_inputs(hf_model, batch)).logits
    return seen[-1], logits


def padded_states(encoder: Any, batch: Batch) -> list[Tensor]:
    real = to_device(np.flatnonzero(_real_places(encoder, batch)), encoder.device)
    layers = encoder(**_inputs(encoder, batch), output_hidden_states=True).hidden_states
    return [states.flatten(0, 1).index_select(0, real) for states in layers]


def pad_tokens(values: Tensor, lengths: np.ndarray, filler: float) -> Tensor:
    """From [token, ...] to [sequence, place, ...]."""
    return nn.utils.rnn.pad_sequence(
        list(values.split(lengths.tolist())), batch_first=True, padding_value=filler
    )


def padding_token(config: Any) -> int:
    return getattr(config, "pad_token_id", None) or 0


def _real_places(model: Any, batch: Batch) -> np.ndarray:
    real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
    if getattr(model.config, "summary_type", None) == "last":
        return real[:, ::-1]  # its head reads the last position, so pad on the left
    return real


def _inputs(model: Any, batch: Batch) -> dict[str, Tensor]:
    real = _real_places(model, batch)
    if not batch.recompute and model.is_activation_checkpointing:
        model.activation_checkpointing_disable()
    elif (
        batch.recompute
        and model.supports_gradient_checkpointing
        and not model.is_activation_checkpointing
    ):
        model.activation_checkpointing_enable({"use_reentrant": False, "determinism_check": "none"})
        # Its hooks would pile up, and only reentrant checkpointing needs them.
        model.disable_input_require_grads()

    def pad(values: np.ndarray, filler: int) -> Tensor:
        padded = np.full(real.shape, filler)
        padded[real] = values
        return to_device(padded, model.device)

    inputs = {
        "input_ids": pad(batch.ids, padding_token(model.config)),
        "attention_mask": pad(np.ones(1), 0),
    }
    return inputs | ({"token_type_ids": pad(batch.types, 0)} if batch.types.any() else {})
