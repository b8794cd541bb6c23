"""The model that is trained and scored: a backbone and its heads, as one torch module."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.model.backbone import Backbone
from metalearn.model.description import HEAD_MODULES, Head
from metalearn.model.heads import Heads
from metalearn.model.kernels.dropout import replace_dropout
from metalearn.model.kernels.padded import classify_padded, pad_tokens
from metalearn.model.transfer import to_device

Weights = dict[str, Tensor]
"""Whole fp32 parameters on the CPU, under the transformers model's names."""


class Network(nn.Module):
    """Runs a model from `load_model`, which holds all the weights, on our batches."""

    def __init__(self, hf_model: Any, heads: Sequence[Head]) -> None:
        super().__init__()
        replace_dropout(hf_model)
        self.hf_model = hf_model
        self.backbone = Backbone(hf_model.base_model)
        self.heads = Heads(hf_model, heads)

    def forward(self, batch: Batch, head: str = "classifier") -> tuple[Tensor, Tensor]:
        """Each sequence's embedding and logits, in fp32. `classifier` is the first label head.

        A classifier's embedding is its hidden layer; the other heads' is the first token's state.
        The span head's logits are [sequence, token, start or end].
        """
        if head in HEAD_MODULES:
            states = self.backbone.last_states(batch)
            if head == "span":
                logits = pad_tokens(self.heads.span_logits(states).float(), batch.lengths, -1e9)
            else:
                logits = self.hf_model.get_submodule(HEAD_MODULES[head])(states, batch.lengths)
            return states[to_device(batch.starts, states.device)].float(), logits
        if self.backbone.packs:
            states = self.backbone.last_states(batch, first_only=True)
            embeddings, logits = self.heads.classify_first_tokens(states, head)
        else:
            own, asked = map(self.heads.output_module, ("classifier", head))
            embeddings, logits = classify_padded(self.hf_model, own, batch)
            if asked is not own:
                logits = asked(embeddings)
        return embeddings.float(), logits.float()

    def weights(self) -> Weights:
        """The weights as loaded. Once an engine has taken them over, ask the engine."""
        return {name: parameter.detach() for name, parameter in self.hf_model.named_parameters()}
