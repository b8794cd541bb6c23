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
from metalearn.model.packed import can_pack, classify_packed, packed_states
from metalearn.model.padded import classify_padded, pad_tokens, padded_states, padding_token
from metalearn.model.stock import HEAD_MODULES, output_layer_name
from metalearn.model.vocabulary import CompactEmbedding

Weights = dict[str, Tensor]
"""Whole fp32 parameters on the CPU, under the stock model's names."""


class Network(nn.Module):
    def __init__(self, stock: Any, tokens: np.ndarray | None = None) -> None:
        """Takes over `stock`, keeping of its vocabulary only `tokens` if they are given."""
        super().__init__()
        self.stock = stock
        self.output_layer = output_layer_name(stock)
        replace_dropout(stock)
        embedding = stock.get_input_embeddings()
        if tokens is not None and type(embedding) is nn.Embedding:
            if tokens.max() >= embedding.num_embeddings:
                raise UserError(f"the tokenizer gives token {tokens.max()}, which the model has no embedding for")
            stock.set_input_embeddings(CompactEmbedding(embedding, np.union1d(tokens, padding_token(stock.config))))

    def forward(self, batch: Batch, head: str = "classifier") -> tuple[Tensor, Tensor]:
        """Each sequence's embedding and logits, in fp32.

        The classifier's embedding is its hidden layer, and the other heads' is the first token's state. The span
        head's logits are [sequence, token, start or end], with no chance left for padding.
        """
        if head in HEAD_MODULES:
            states, module = self.states(batch)[-1], self.stock.get_submodule(HEAD_MODULES[head])
            if head == "span":
                logits = pad_tokens(module(states).float(), batch.lengths, -1e9)
            else:
                logits = module(states, batch.lengths)
            return states[batch.lengths.cumsum() - batch.lengths].float(), logits
        if can_pack(self.stock.config):
            embeddings, logits = classify_packed(self.stock, batch)
        else:
            embeddings, logits = classify_padded(self.stock, self.stock.get_submodule(self.output_layer), batch)
        return embeddings.float(), logits.float()

    def states(self, batch: Batch) -> list[Tensor]:
        """Every token's state, after the embeddings and after each layer."""
        return (packed_states if can_pack(self.stock.config) else padded_states)(self.stock.base_model, batch)

    def head_of(self, parameter: str) -> str | None:
        """The head that alone uses a parameter. None if every step uses it."""
        heads = {module: head for head, module in HEAD_MODULES.items() if hasattr(self.stock, module)}
        if not heads or parameter.partition(".")[0] in heads:
            return heads.get(parameter.partition(".")[0])
        in_encoder = parameter.startswith(f"{self.stock.base_model_prefix}.") and ".pooler" not in parameter
        return None if in_encoder else "classifier"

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


def with_prototypes(weights: Mapping[str, Tensor], layer: str, prototypes: Tensor) -> Weights:
    """The nearest prototype is a linear rule, 2 mu . x - |mu|^2, so it can take the output layer's place."""
    matrix, bias = 2 * prototypes, -prototypes.square().sum(-1)
    # What all classes share decides nothing, and would cost bf16 its precision.
    return {**weights, f"{layer}.weight": matrix - matrix.mean(0), f"{layer}.bias": bias - bias.mean()}
