"""A model's own forward pass on a packed batch, through transformers' attention interface.

The model sees one long sequence whose positions start again with each text. Its attention is ours.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
lazy from transformers import AttentionInterface, AttentionMaskInterface
lazy from transformers.integrations.sdpa_attention import sdpa_attention_forward
lazy from transformers.masking_utils import sdpa_mask

from metalearn.model.kernels.attention import Attention, ScoreRules
from metalearn.model.kernels.dropout import Dropout
from metalearn.model.kernels.padded import set_recomputation


def run_model(
    encoder: Any, inputs: Sequence[Tensor], attend: Attention, recompute: bool
) -> list[Tensor]:
    """Every layer's states. `inputs` are the tokens' ids, their types if any, and positions."""
    # It stays set, because recomputation runs the layers again after this call has returned.
    encoder.config._attn_implementation = _registered_name()
    set_recomputation(encoder, recompute)
    ids, *types, positions = (values[None] for values in inputs)
    outputs = encoder(
        input_ids=ids,
        position_ids=positions,
        **{"token_type_ids": types[0]} if types else {},
        attention_mask=ids[:, None, None],  # given any mask with four axes, it builds none
        use_cache=False,
        output_hidden_states=True,
        packed_attention=attend,
    )
    return [states[0] for states in (*outputs.hidden_states[:-1], outputs.last_hidden_state)]


@functools.cache
def _registered_name() -> str:
    name = "metalearn_packed"
    AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(name, sdpa_mask)
    return name


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    packed_attention: Attention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """What a layer calls, with tensors of [1, head, token, size]. A padded batch gets its usual."""
    if packed_attention is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    heads, causal, window = query.shape[1], options.get("is_causal"), options.get("sliding_window")
    rules = ScoreRules(
        scale=options.get("scaling"),
        causal=bool(module.is_causal if causal is None else causal),
        reach=window - 1 if window else None,
    )
    query, key, value = (_by_token(one, heads) for one in (query, key, value))
    context = packed_attention(query, key, value, _dropout(options.get("dropout", 0.0)), rules)
    return context.unflatten(1, (heads, -1))[None], None


def _by_token(by_head: Tensor, heads: int) -> Tensor:
    """From [1, head, token, size] to [token, head x size], repeating a key that heads share."""
    tokens = by_head.squeeze(0).transpose(0, 1).unsqueeze(2)
    return tokens.expand(-1, -1, heads // tokens.shape[1], -1).flatten(1)


@functools.cache
def _dropout(rate: float) -> Dropout:
    """The interface gives a rate, which is 0 outside training, and no module."""
    return Dropout(rate)
