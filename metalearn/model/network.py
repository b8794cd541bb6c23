"""The model that is trained and scored: a backbone and its heads, as one torch module."""

from collections.abc import MutableMapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from metalearn.data.corpus import Batch
from metalearn.model.backbone import Backbone
from metalearn.model.description import HEAD_MODULES, RIDGE_HEAD, Head
from metalearn.model.heads import Heads
from metalearn.model.kernels.choice import packs_correctly
from metalearn.model.kernels.dropout import replace_dropout
from metalearn.model.kernels.padded import classify_padded, pad_tokens
from metalearn.model.pooling import classifier_pooling, pool, pool_layers
from metalearn.model.transfer import to_device

Weights = MutableMapping[str, Tensor]
"""Whole fp32 parameters on the CPU, under the transformers model's names.

Under ZeRO 3 each is gathered when it is looked up, so all ranks must look up the same ones.
"""


class Network(nn.Module):
    """Runs a model from `load_model`, which holds all the weights, on our batches."""

    def __init__(self, hf_model: Any, heads: Sequence[Head]) -> None:
        super().__init__()
        replace_dropout(hf_model)
        self.hf_model = hf_model
        self.backbone = Backbone(hf_model.base_model)
        if not packs_correctly(hf_model.config):
            self.backbone.kernels = "padded"
        self.heads = Heads(hf_model, heads)
        self.embeds_by_mean = False
        """Whether a classifier's embedding is its mean token, at length 1."""

    def forward(self, batch: Batch, head: str = "classifier") -> tuple[Tensor, Tensor]:
        """Each sequence's embedding and logits, in fp32. `classifier` is the first label head.

        A classifier's embedding is its hidden layer; the other heads' is the first token's state.
        The span head's logits are [sequence, token, start or end]. The ridge head has no logits
        until it is solved, and its embedding is `pool_layers`, laid end to end.
        """
        if head == RIDGE_HEAD.name:
            pooled = pool_layers(self.backbone.all_states(batch), batch.lengths).flatten(1)
            return pooled, pooled[:, :0]
        if head in HEAD_MODULES:
            states = self.backbone.last_states(batch)
            if head == "span":
                logits = pad_tokens(self.heads.span_logits(states).float(), batch.lengths, -1e9)
            else:
                logits = self.hf_model.get_submodule(HEAD_MODULES[head])(states, batch.lengths)
            return states[to_device(batch.starts, states.device)].float(), logits
        if self.embeds_by_mean:
            states = self.backbone.last_states(batch)
            means = nn.functional.normalize(pool(states, batch.lengths))
            return means, self.classify(batch, head, states)[1]
        return self.classify(batch, head)

    def reads_first_tokens(self, head: str) -> bool:
        """Whether `forward` asks a packed encoder for each sequence's first token alone."""
        classifies = head not in (*HEAD_MODULES, RIDGE_HEAD.name) and not self.embeds_by_mean
        return classifies and classifier_pooling(self.hf_model.config) == "first"

    def classify(
        self, batch: Batch, head: str, last_states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """A label head's hidden layer and logits. A packed encoder reuses `last_states`."""
        if self.backbone.packs:
            states = self.backbone.pooled_states(batch, last_states)
            embeddings, logits = self.heads.classify_pooled(states, head)
        else:
            own, asked = map(self.heads.output_module, ("classifier", head))
            classify = partial(classify_padded, self.hf_model, own)
            embeddings, logits = self.backbone.run_padded(classify, batch)
            if asked is not own:
                logits = asked(embeddings)
        return embeddings.float(), logits.float()

    def weights(self) -> dict[str, Tensor]:
        """The weights as loaded. Once an engine has taken them over, ask the engine."""
        return {name: parameter.detach() for name, parameter in self.hf_model.named_parameters()}
