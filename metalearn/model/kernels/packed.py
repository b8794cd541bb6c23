"""An encoder on a packed batch, through its own modules and with no padding."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from metalearn.data.corpus import Batch
from metalearn.model.kernels.attention import (
    PLAIN_SCORES,
    Attention,
    ScoreRules,
    plan_attention,
    positions_in_sequence,
)
from metalearn.model.kernels.families import WITH_BERT_LAYERS, has_position_bias
from metalearn.model.kernels.in_place import plan_in_place
from metalearn.model.kernels.interface import run_model
from metalearn.model.kernels.relative import DebertaScores, MPNetScores
from metalearn.model.kernels.varlen import plan_varlen
from metalearn.model.pretrained import position_before_first
from metalearn.model.transfer import to_device

_POSITION_BIASES: dict[str, Any] = {"deberta-v2": DebertaScores, "mpnet": MPNetScores}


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


def pack_inputs(
    encoder: Any, batch: Batch, varlen: bool, device: torch.device | None = None
) -> PackedInputs:
    heads, device = encoder.config.num_attention_heads, device or encoder.device
    inputs = tuple(to_device(array, device) for array in token_inputs(encoder.config, batch))
    plans: tuple[Attention, Attention]
    if varlen:
        plans = plan_varlen(batch.lengths, heads, device)
    elif device.type == "cpu" and not encoder.training and not has_position_bias(encoder.config):
        plans = plan_in_place(batch.lengths, heads)
    else:
        plans = plan_attention(batch.lengths, heads, device)
    return PackedInputs(inputs, to_device(batch.starts, device), *plans)


def take_inputs(encoder: Any, batch: Batch, varlen: bool) -> PackedInputs:
    """Those that were prefetched, or else new ones."""
    return _AHEAD.pop(batch) if batch in _AHEAD else pack_inputs(encoder, batch, varlen)


def packed_states(
    encoder: Any, batch: Batch, first_only: bool = False, varlen: bool = False
) -> list[Tensor]:
    return run_layers(encoder, take_inputs(encoder, batch, varlen), first_only, batch.recompute)


def run_layers(
    encoder: Any, packed: PackedInputs, first_only: bool, recompute: bool = False
) -> list[Tensor]:
    """The states after the embeddings and after each layer.

    With `first_only`, the last holds only the rows `packed.firsts`. In a layer like BERT's, no
    others are computed.
    """
    model_type = encoder.config.model_type
    if model_type not in WITH_BERT_LAYERS:
        *lower, last = run_model(encoder, packed.inputs, packed.from_all, recompute)
        return [*lower, last.index_select(0, packed.firsts) if first_only else last]
    layers, outputs = encoder.encoder.layer, [embed(encoder, *packed.inputs)]
    make_biases = _POSITION_BIASES.get(model_type)
    biases = make_biases(encoder.encoder) if make_biases else None
    for layer in layers:
        states = queries = outputs[-1]
        attend = packed.from_all
        if first_only and layer is layers[-1]:
            queries, attend = states.index_select(0, packed.firsts), packed.from_first
        rules = biases.rules(layer.attention) if biases else PLAIN_SCORES
        arguments = layer, states, queries, attend, rules
        if recompute:
            # ZeRO 3 frees weights as it goes, which the check would take for another computation.
            outputs.append(
                checkpoint(run_layer, *arguments, use_reentrant=False, determinism_check="none")
            )
        else:
            outputs.append(run_layer(*arguments))
    return outputs


def trained_weights(encoder: Any) -> Iterator[Tensor]:
    """The weights that learn from `run_layers`. A pooler belongs to the classifier."""
    for name, weight in encoder.named_parameters():
        if weight.requires_grad and not name.startswith("pooler."):
            yield weight


def embed(encoder: Any, ids: Tensor, types: Tensor, positions: Tensor) -> Tensor:
    states = encoder.embeddings(
        input_ids=ids[None], token_type_ids=types[None], position_ids=positions[None]
    )[0]
    if hasattr(encoder, "embeddings_project"):  # a small ELECTRA
        return encoder.embeddings_project(states)
    if encoder.config.model_type == "rembert":
        return encoder.encoder.embedding_hidden_mapping_in(states)
    return states


def run_layer(
    layer: Any, states: Tensor, queries: Tensor, attend: Attention, rules: ScoreRules
) -> Tensor:
    def context(query: Any, key: Any, value: Any, dropout: Any) -> Tensor:
        return attend(query(queries), key(states), value(states), dropout, rules)

    outer = layer.attention
    if hasattr(outer, "attn"):  # MPNet
        block = outer.attn
        mixed = block.o(context(block.q, block.k, block.v, block.dropout))
        attended = outer.LayerNorm(outer.dropout(mixed) + queries)
    elif hasattr(block := outer.self, "query_proj"):  # DeBERTa
        mixed = context(block.query_proj, block.key_proj, block.value_proj, block.dropout)
        attended = outer.output(mixed, queries)
    else:
        attended = outer.output(
            context(block.query, block.key, block.value, block.dropout), queries
        )
    return layer.output(layer.intermediate(attended), attended)


def token_inputs(config: Any, batch: Batch) -> tuple[np.ndarray, ...]:
    """Each token's id, type and position. Most decoders have no types, and are given none."""
    start = position_before_first(config.model_type, config.pad_token_id)
    if start is None:
        positions = positions_in_sequence(batch.lengths)
    else:  # these also skip any padding token in the text
        counted = batch.ids != start
        total = counted.cumsum()
        in_sequence = total - np.repeat((total - counted)[batch.starts], batch.lengths)
        positions = in_sequence * counted + start
    has_types = config.model_type in WITH_BERT_LAYERS or hasattr(config, "type_vocab_size")
    if has_types or batch.types.any():
        return batch.ids, batch.types, positions
    return batch.ids, positions
