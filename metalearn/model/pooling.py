"""From the states of a text's tokens to a few vectors for the whole text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch
from metalearn.model.kernels.families import DECODERS
from metalearn.model.transfer import to_device

POOLED_VIEWS = 4


def pool(states: Tensor, lengths: np.ndarray, how: str = "mean") -> Tensor:
    """Each sequence's `mean` or `max` over its tokens, in fp32."""
    on_device = to_device(lengths, states.device)
    # `unsafe` skips a check of the lengths, which would make the host wait for the device.
    return torch.segment_reduce(states.float(), how, lengths=on_device, unsafe=True)


def classifier_pooling(config: Any) -> str:
    """What a packed model's classifier reads: the `first` token, the `last`, or their `mean`."""
    if config.model_type in DECODERS:
        return "last"
    return (
        "mean"
        if config.model_type == "modernbert" and config.classifier_pooling == "mean"
        else "first"
    )


def pool_for_classifier(config: Any, states: Tensor, batch: Batch) -> Tensor:
    """From every token's state to the one for each sequence that the classifier reads."""
    how, rows = classifier_pooling(config), batch.starts
    if how == "mean":  # as a product, because `pool` has no second derivative
        sequences = np.arange(len(rows))
        owners = to_device(sequences.repeat(batch.lengths), states.device)
        members = (owners == to_device(sequences, states.device)[:, None]).float()
        return (members @ states.float() / members.sum(1, keepdim=True)).to(states.dtype)
    if how == "last":  # as in transformers, it is the last that is not the padding token
        places = np.arange(len(batch.ids)) * (batch.ids != config.pad_token_id)
        rows = np.maximum(np.maximum.reduceat(places, rows), rows)
    return states.index_select(0, to_device(rows, states.device))


def pool_layers(states: Sequence[Tensor], lengths: np.ndarray) -> Tensor:
    """Four views of each sequence, as [sequence, view, width], from every layer's `states`.

    The last layer has the meaning of text in languages that the encoder knows. Lower layers stay
    closer to the words, and serve better in other languages. The maximum keeps single telling
    words, which a mean dilutes.
    """
    depth = len(states) - 1  # the first is the embeddings'

    def mean_between(low: float, high: float) -> Tensor:
        first = max(1, round(low * depth))
        layers = states[first : max(first, round(high * depth)) + 1]
        return torch.stack([pool(layer, lengths) for layer in layers]).mean(0)

    views = [
        pool(states[-1], lengths),
        mean_between(0.6, 0.85),
        mean_between(0, 0.45),
        pool(states[round(0.75 * depth)], lengths, "max"),
    ]
    return torch.stack(views, dim=1)
