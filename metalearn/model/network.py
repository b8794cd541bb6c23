"""The model that is trained: a stock classifier, run by the fastest route that gives its results."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.config.settings import Kernels
from metalearn.data.corpus import Batch
from metalearn.errors import UserError
from metalearn.model.bucketed import bucketed_states
from metalearn.model.kernels import has_flash_attention
from metalearn.model.kernels.dropout import replace_dropout
from metalearn.model.kernels.graphs import GraphedEncoder
from metalearn.model.kernels.packed import (
    can_pack,
    classify_first_tokens,
    packed_states,
    prefetch_inputs,
)
from metalearn.model.kernels.padded import classify_padded, pad_tokens, padded_states, padding_token
from metalearn.model.kernels.prepacked import prepack
from metalearn.model.loading import HEAD_MODULES, output_layer_name
from metalearn.model.transfer import to_device
from metalearn.model.vocabulary import CompactEmbedding

Weights = dict[str, Tensor]
"""Whole fp32 parameters on the CPU, under the stock model's names."""


class Network(nn.Module):
    def __init__(self, hf_model: Any, tokens: np.ndarray | None = None) -> None:
        """Takes over `stock`, keeping of its vocabulary only `tokens` if they are given."""
        super().__init__()
        self.hf_model = hf_model
        self.kernels: Kernels = "packed"
        self.output_layer = output_layer_name(hf_model)
        replace_dropout(hf_model)
        embedding = hf_model.get_input_embeddings()
        if tokens is not None and type(embedding) is nn.Embedding:
            if tokens.max() >= embedding.num_embeddings:
                raise UserError(
                    f"the tokenizer gives token {tokens.max()}, which the model has no embedding for"
                )
            hf_model.set_input_embeddings(
                CompactEmbedding(embedding, np.union1d(tokens, padding_token(hf_model.config)))
            )

    def forward(self, batch: Batch, head: str = "classifier") -> tuple[Tensor, Tensor]:
        """Each sequence's embedding and logits, in fp32.

        The classifier's embedding is its hidden layer, and the other heads' is the first token's state. The span
        head's logits are [sequence, token, start or end], with no chance left for padding.
        """
        if head in HEAD_MODULES:
            states, module = (
                self._last_states(batch),
                self.hf_model.get_submodule(HEAD_MODULES[head]),
            )
            if head == "span":
                logits = pad_tokens(module(states).float(), batch.lengths, -1e9)
            else:
                logits = module(states, batch.lengths)
            return states[to_device(batch.starts, states.device)].float(), logits
        if can_pack(self.hf_model.config):
            embeddings, logits = classify_first_tokens(
                self.hf_model, self._last_states(batch, first_only=True)
            )
        else:
            embeddings, logits = classify_padded(
                self.hf_model, self.hf_model.get_submodule(self.output_layer), batch
            )
        return embeddings.float(), logits.float()

    def states(self, batch: Batch) -> list[Tensor]:
        """Every token's state, after the embeddings and after each layer."""
        return (packed_states if can_pack(self.hf_model.config) else padded_states)(
            self.hf_model.base_model, batch
        )

    def expect(self, batch: Batch) -> None:
        """Send a batch to the device ahead of its pass."""
        if can_pack(self.hf_model.config) and self.kernels in ("packed", "varlen"):
            prefetch_inputs(self.hf_model.base_model, batch, self.kernels == "varlen")

    def _last_states(self, batch: Batch, first_only: bool = False) -> Tensor:
        encoder = self.hf_model.base_model
        if not can_pack(self.hf_model.config):
            return padded_states(encoder, batch)[-1]
        learning = self.training and encoder.encoder.layer[-1].output.dense.weight.requires_grad
        whole_training_pass = learning and torch.is_grad_enabled() and not batch.recompute
        if self.kernels == "graphs" and whole_training_pass:
            return self._graphed(batch, first_only)
        if self.kernels == "compiled" and whole_training_pass:
            states = bucketed_states(encoder, batch)
            return states[to_device(batch.starts, states.device)] if first_only else states
        return packed_states(encoder, batch, first_only, self.kernels in ("varlen", "graphs"))[-1]

    @functools.cached_property
    def _graphed(self) -> GraphedEncoder:
        """Made at the first pass, by when an engine has put the weights where they stay."""
        return GraphedEncoder(self.hf_model.base_model)

    def head_of(self, parameter: str) -> str | None:
        """The head that alone uses a parameter. None if every step uses it."""
        heads = {
            module: head for head, module in HEAD_MODULES.items() if hasattr(self.hf_model, module)
        }
        if not heads or parameter.partition(".")[0] in heads:
            return heads.get(parameter.partition(".")[0])
        in_encoder = (
            parameter.startswith(f"{self.hf_model.base_model_prefix}.")
            and ".pooler" not in parameter
        )
        return None if in_encoder else "classifier"

    def weights(self) -> Weights:
        """Until an engine takes them over."""
        return {name: parameter.detach() for name, parameter in self.hf_model.named_parameters()}

    def skeleton(self) -> Network:
        """A copy with no weights, which stays plain when an engine takes over this one."""
        return self._copy(
            {name: parameter.to("meta") for name, parameter in self.hf_model.named_parameters()}
        )

    def with_weights(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> Network:
        """A copy that holds `weights`, for scoring."""
        packed_on_cpu = device.type == "cpu" and can_pack(self.hf_model.config)
        # A whole vocabulary is most of the model, and is mapped from its file. Only the rows looked up are converted.
        table = self.hf_model.get_input_embeddings().weight if packed_on_cpu else None
        dtypes = {
            name: None if one is table else dtype for name, one in self.hf_model.named_parameters()
        }
        network = (
            self._copy({name: one.to(device, dtypes[name]) for name, one in weights.items()})
            .to(device)
            .eval()
        )
        network.hf_model.get_input_embeddings().register_forward_hook(
            lambda _, __, rows: rows.to(dtype)
        )
        flash = self.kernels in ("auto", "varlen", "graphs") and has_flash_attention(device, dtype)
        network.kernels = "varlen" if flash else "packed"
        if packed_on_cpu and dtype == torch.bfloat16:
            prepack(network.hf_model.base_model)
        return network

    def _copy(self, weights: Mapping[str, Tensor]) -> Network:
        already_copied = {
            id(parameter): nn.Parameter(weights[name], requires_grad=False)
            for name, parameter in self.hf_model.named_parameters()
        }
        return copy.deepcopy(self, already_copied)


def with_prototypes(
    weights: Mapping[str, Tensor], layer: str, prototypes: Tensor, scale: float = 1.0
) -> Weights:
    """The nearest prototype is a linear rule, 2 mu . x - |mu|^2, so it can take the output layer's place."""
    matrix, bias = 2 * scale * prototypes, -scale * prototypes.square().sum(-1)
    # What all classes share decides nothing, and would cost bf16 its precision.
    return {
        **weights,
        f"{layer}.weight": matrix - matrix.mean(0),
        f"{layer}.bias": bias - bias.mean(),
    }
