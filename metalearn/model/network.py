"""The model that is trained: a stock classifier, run by the fastest route that gives its results."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.errors import UserError
from metalearn.model.dropout import replace_dropout
from metalearn.model.packed import can_pack, classify_packed
from metalearn.model.padded import classify_padded, padding_token
from metalearn.model.stock import output_layer_name
from metalearn.model.vocabulary import CompactEmbedding

Weights = dict[str, Tensor]
"""Whole fp32 parameters on the CPU, under the stock model's names."""


class Network(nn.Module):
    def __init__(self, stock: Any, tokens: np.ndarray) -> None:
        """Takes over `stock`, keeping of its vocabulary only `tokens`."""
        super().__init__()
        self.stock = stock
        self.output_layer = output_layer_name(stock)
        replace_dropout(stock)
        embedding = stock.get_input_embeddings()
        if type(embedding) is nn.Embedding:
            if tokens.max() >= embedding.num_embeddings:
                raise UserError(f"the tokenizer gives token {tokens.max()}, which the model has no embedding for")
            stock.set_input_embeddings(CompactEmbedding(embedding, np.union1d(tokens, padding_token(stock.config))))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each example's embedding (the head's hidden layer) and logits, in fp32."""
        if can_pack(self.stock.config):
            embeddings, logits = classify_packed(self.stock, batch)
        else:
            embeddings, logits = classify_padded(self.stock, self.stock.get_submodule(self.output_layer), batch)
        return embeddings.float(), logits.float()

    def skeleton(self) -> "Network":
        """A copy with no weights, which stays plain when an engine takes over this one."""
        return self._copy({name: parameter.to("meta") for name, parameter in self.stock.named_parameters()})

    def with_weights(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> "Network":
        """A copy that holds `weights`, for scoring."""
        return self._copy({name: weight.to(device, dtype) for name, weight in weights.items()}).to(device).eval()

    def _copy(self, weights: Mapping[str, Tensor]) -> "Network":
        already_copied = {
            id(parameter): nn.Parameter(weights[name], requires_grad=False)
            for name, parameter in self.stock.named_parameters()
        }
        return copy.deepcopy(self, already_copied)
