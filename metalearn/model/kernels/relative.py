"""What MPNet and DeBERTa add to attention's scores, for the distance between two tokens.

Tensors are [bin, head, query, key]. A text's tokens lie side by side in their bin, so distances in
the bin are those in the text.
"""

import functools
from typing import Any

import torch
from torch import Tensor
lazy from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from metalearn.model.kernels.attention import ScoreRules
from metalearn.model.transfer import to_device


class MPNetScores:
    """A learned bias for each head and range of distances, which all layers share."""

    def __init__(self, stack: Any) -> None:
        self._table = stack.relative_attention_bias
        self._buckets = functools.cache(lambda apart: stack.relative_position_bucket(-apart[:, 0]))

    def rules(self, _attention: Any) -> ScoreRules:
        return ScoreRules(bias=self._bias)

    def _bias(self, _query: Tensor, _key: Tensor, distances: Tensor) -> Tensor:
        return self._table(self._buckets(distances)).permute(0, 3, 1, 2)


class DebertaScores:
    """Each query and key is also compared with an embedding of their distance (He et al. 2021).

    transformers projects and compares the embeddings of all distances. A batch of short texts needs
    few of them.
    """

    def __init__(self, stack: Any) -> None:
        self._stack = stack
        self._rows = functools.cache(self._find_rows)

    def rules(self, attention: Any) -> ScoreRules:
        block = attention.self
        terms = 1 + len({"c2p", "p2c"}.intersection(block.pos_att_type))
        scale = (terms * block.attention_head_size) ** -0.5
        return ScoreRules(scale=scale, bias=functools.partial(self._bias, block, scale))

    def _bias(
        self, block: Any, scale: float, query: Tensor, key: Tensor, distances: Tensor
    ) -> Tensor:
        used, places = self._rows(distances, block.pos_ebd_size)
        embeddings = self._stack.rel_embeddings(used)
        if "layer_norm" in self._stack.norm_rel_ebd:
            embeddings = self._stack.LayerNorm(embeddings)
        embeddings = block.pos_dropout(embeddings)
        places = places.expand(*query.shape[:3], -1)

        def projected(name: str) -> Tensor:
            linear = getattr(block, name if block.share_att_key else f"pos_{name}")
            return (scale * linear(embeddings)).unflatten(1, (query.shape[1], -1)).transpose(0, 1)

        terms = []
        if "c2p" in block.pos_att_type:
            terms.append((query @ projected("key_proj").mT).gather(3, places))
        if "p2c" in block.pos_att_type:
            terms.append((projected("query_proj") @ key.mT).gather(2, places))
        return functools.reduce(torch.add, terms)

    def _find_rows(self, distances: Tensor, middle: int) -> tuple[Tensor, Tensor]:
        """The table's rows that are in use, and each distance's place among them.

        Row `middle` is for a distance of 0. They are found on the host, so that it need not wait.
        """
        width, buckets = distances.shape[-1], self._stack.position_buckets
        apart = torch.arange(1 - width, width)
        if buckets > 0:
            apart = make_log_bucket_position(apart, buckets, self._stack.max_relative_positions)
        used, places = (apart.long() + middle).clamp(0, 2 * middle - 1).unique(return_inverse=True)
        used, places = (to_device(one.numpy(), distances.device) for one in (used, places))
        return used, places[distances + width - 1]
