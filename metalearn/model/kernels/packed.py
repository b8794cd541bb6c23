"""BERT and its relatives on a packed batch, through their own modules and with no padding."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from metalearn.data.corpus import Batch
from metalearn.model.kernels.attention import Attention, plan_attention, positions_in_sequence
from metalearn.model.kernels.varlen import plan_varlen
from metalearn.model.pretrained import ROBERTA_FAMILY
from metalearn.model.transfer import to_device


def can_pack(config: Any) -> bool:
    return config.model_type in ("bert", *ROBERTA_FAMILY) and not config.is_decoder


@dataclass(frozen=True)
class PackedInputs:
    """A batch's token inputs and attention plans, already on the device."""

    inputs: tuple[Tensor, ...]
    firsts: Tensor
    from_all: Attention
    from_first: Attention


_AHEAD: weakref.WeakKeyDictionary[Batch, PackedInputs] = weakref.WeakKeyDictionary()


def prefetch_inputs(encoder: Any, batch: Batch, varlen: bool) -> None:
    _AHEAD[batch] = pack_inputs(encoder, batch, varlen)


def pack_inputs(encoder: Any, batch: Batch, varlen: bool) -> PackedInputs:
    heads, device = encoder.config.num_attention_heads, encoder.device
    inputs = tuple(to_device(array, device) for array in token_inputs(encoder.config, batch))
    plans = (
        plan_varlen(batch.lengths, heads, device)
        if varlen
        else plan_attention(batch.lengths, heads, encoder.embeddings.LayerNorm.weight.dtype, device)
    )
    return PackedInputs(inputs, to_device(batch.starts, device), *plans)


def packed_states(
    encoder: Any, batch: Batch, first_only: bool = False, varlen: bool = False
) -> list[Tensor]:
    packed = _AHEAD.pop(batch) if batch in _AHEAD else pack_inputs(encoder, batch, varlen)
    return run_layers(encoder, packed, first_only, batch.recompute)


def run_layers(
    encoder: Any, packed: PackedInputs, first_only: bool, recompute: bool = False
) -> list[Tensor]:
    """With `first_only`, the last layer computes nothing but each sequence's first token."""
    layers, outputs = encoder.encoder.layer, [embed(encoder, *packed.inputs)]
    for layer in layers:
        states = outputs[-1]
        if first_only and layer is layers[-1]:
            arguments = layer, states, states.index_select(0, packed.firsts), packed.from_first
        else:
            arguments = layer, states, states, packed.from_all
        if recompute:
            # ZeRO 3 frees weights as it goes, which the check would take for another computation.
            outputs.append(
                checkpoint(run_layer, *arguments, use_reentrant=False, determinism_check="none")
            )
        else:
            outputs.append(run_layer(*arguments))
    return outputs


def embed(encoder: Any, ids: Tensor, types: Tensor, positions: Tensor) -> Tensor:
    return encoder.embeddings(
        input_ids=ids[None], token_type_ids=types[None], position_ids=positions[None]
    )[0]


def run_layer(layer: Any, states: Tensor, queries: Tensor, attend: Attention) -> Tensor:
    block = layer.attention.self
    context = attend(block.query(queries), block.key(states), block.value(states), block.dropout)
    attended = layer.attention.output(context, queries)
    return layer.output(layer.intermediate(attended), attended)


def token_inputs(config: Any, batch: Batch) -> tuple[np.ndarray, ...]:
    """Each token's id, type and position."""
    if config.model_type not in ROBERTA_FAMILY:
        return batch.ids, batch.types, positions_in_sequence(batch.lengths)
    # RoBERTa's positions start after its padding index, and skip any padding token in the text.
    counted = batch.ids != config.pad_token_id
    total = counted.cumsum()
    in_sequence = total - np.repeat((total - counted)[batch.starts], batch.lengths)
    positions = in_sequence * counted + config.pad_token_id
    return batch.ids, batch.types, positions
