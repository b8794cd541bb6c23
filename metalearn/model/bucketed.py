"""The packed encoder under torch.compile. Tokens stay in bins throughout, so that batches have few shapes."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.model.kernels.attention import first_fit, positions_in_sequence
from metalearn.model.kernels.packed import embed, run_layer, token_inputs
from metalearn.model.kernels.padded import padding_token
from metalearn.model.transfer import to_device

_WIDTH_STEP = 32


def bucket(count: int) -> int:
    """The next of 1 to 8, 10, 12, 14, 16, 20 and so on: under a quarter more."""
    step = 2 ** max(0, count.bit_length() - 3)
    return -(-count // step) * step


def bucketed_states(encoder: Any, batch: Batch) -> Tensor:
    """The last layer's states, end to end."""
    width = _WIDTH_STEP * bucket(-(-int(batch.lengths.max()) // _WIDTH_STEP))
    bins, offsets, _ = first_fit(batch.lengths, width)
    owners = np.repeat(np.arange(len(bins)), batch.lengths)
    places = (bins * width + offsets)[owners] + positions_in_sequence(batch.lengths)
    binned = np.zeros((4, bucket(int(bins.max()) + 1) * width), np.int64)
    binned[0] = padding_token(encoder.config)
    binned[:, places] = *token_inputs(encoder.config, batch), owners + 1
    states = _compiled()(encoder, to_device(binned.reshape(4, -1, width), encoder.device))
    return states.index_select(0, to_device(places, states.device))


@functools.cache
def _compiled() -> Callable[[Any, Tensor], Tensor]:
    return torch.compile(_encode)


def _encode(encoder: Any, binned: Tensor) -> Tensor:
    ids, types, positions, owners = binned
    together, heads = (
        owners[:, None, :, None] == owners[:, None, None, :],
        encoder.config.num_attention_heads,
    )

    def attend(query: Tensor, key: Tensor, value: Tensor, dropout: nn.Dropout) -> Tensor:
        query, key, value = (
            one.view(*owners.shape, heads, -1).transpose(1, 2) for one in (query, key, value)
        )
        rate = dropout.p if dropout.training else 0.0
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, together, rate)
        return mixed.transpose(1, 2).reshape(owners.numel(), -1)

    states = embed(encoder, ids.flatten(), types.flatten(), positions.flatten())
    for layer in encoder.encoder.layer:
        states = run_layer(layer, states, states, attend)
    return states
