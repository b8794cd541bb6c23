"""BERT and its relatives on a packed batch, through their own modules and with no padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from metalearn.data.corpus import Batch
from metalearn.model.attention import plan_attention, positions_in_sequence
from metalearn.model.pretrained import ROBERTA_FAMILY


def can_pack(config: Any) -> bool:
    return config.model_type in ("bert", *ROBERTA_FAMILY) and not config.is_decoder


def classify_packed(stock: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """The head's hidden layer and the logits."""
    states, head = packed_states(stock.base_model, batch, first_only=True)[-1], stock.classifier
    if stock.config.model_type == "bert":
        hidden = stock.base_model.pooler(states[:, None])
        return hidden, head(stock.dropout(hidden))
    hidden = head.dense(head.dropout(states)).tanh()
    return hidden, head.out_proj(head.dropout(hidden))


def packed_states(encoder: Any, batch: Batch, first_only: bool = False) -> list[Tensor]:
    """With `first_only`, the last layer computes nothing but each sequence's first token."""
    starts = batch.lengths.cumsum() - batch.lengths
    ids, types, positions, firsts = (
        torch.from_numpy(array).to(encoder.device, non_blocking=True)
        for array in (batch.ids, batch.types, _positions(encoder.config, batch, starts), starts)
    )
    states = encoder.embeddings(input_ids=ids[None], token_type_ids=types[None], position_ids=positions[None])[0]
    from_all, from_first = plan_attention(
        batch.lengths, encoder.config.num_attention_heads, states.dtype, states.device
    )
    layers, outputs = encoder.encoder.layer, [states]
    for layer in layers:
        queries, attend = (states[firsts], from_first) if first_only and layer is layers[-1] else (states, from_all)
        block = layer.attention.self
        context = attend(block.query(queries), block.key(states), block.value(states), block.dropout)
        attended = layer.attention.output(context, queries)
        states = layer.output(layer.intermediate(attended), attended)
        outputs.append(states)
    return outputs


def _positions(config: Any, batch: Batch, starts: np.ndarray) -> np.ndarray:
    if config.model_type not in ROBERTA_FAMILY:
        return positions_in_sequence(batch.lengths)
    # RoBERTa counts on from its padding index, and passes over a padding token that the text itself holds.
    counted = batch.ids != config.pad_token_id
    total = counted.cumsum()
    return (total - np.repeat((total - counted)[starts], batch.lengths)) * counted + config.pad_token_id
