"""A model's heads: where their parameters lie, and running them.

Every label set has an output layer of its own, over the hidden layer of the architecture's
classifier. The first label set uses that classifier's own output layer, so that transformers
loads it.
"""

import copy
from collections.abc import MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn

from metalearn.model.description import HEAD_MODULES, Head
from metalearn.model.kernels.families import DECODERS

LABEL_HEADS = "label_heads"
"""The module that holds the output layers of the second and later label sets."""


class Heads:
    """Finds the modules of a model's heads. A head is named by `Head.name`."""

    def __init__(self, hf_model: Any, heads: Sequence[Head]) -> None:
        self._hf_model, self._own_output_layer = hf_model, output_layer_name(hf_model)
        self._is_only_head = len(heads) == 1 and bool(heads[0].labels)
        # In transformers, ModernBERT's span head has the same hidden layer as its classifier.
        self._shares_hidden_layer = hf_model.config.model_type == "modernbert"
        first, *self._later_label_heads = [head.name for head in heads if head.labels] or [""]
        self._names_of_first = frozenset([first, "classifier"])

    def output_layer(self, head: str) -> str:
        """The name of a label head's last layer."""
        if head in self._later_label_heads:
            return f"{LABEL_HEADS}.{head}"
        return self._own_output_layer

    def output_module(self, head: str) -> nn.Module:
        return self._hf_model.get_submodule(self.output_layer(head))

    def classify_pooled(self, states: Tensor, head: str) -> tuple[Tensor, Tensor]:
        """A packed model's hidden layer and logits, from one state for each sequence."""
        hidden, dropout = _hidden_layer(self._hf_model, states)
        return hidden, self.output_module(head)(dropout(hidden) if dropout else hidden)

    def span_logits(self, states: Tensor) -> Tensor:
        """Each token's start and end logits."""
        hf_model = self._hf_model
        if self._shares_hidden_layer:
            states = hf_model.drop(hf_model.head(states))
        return hf_model.get_submodule(HEAD_MODULES["span"])(states)

    def users_of(self, parameter: str) -> frozenset[str] | None:
        """The heads whose batches train a parameter. None if every batch does."""
        if self._is_only_head or in_encoder(self._hf_model, parameter):
            return None
        module, *rest = parameter.split(".")
        for head, name in HEAD_MODULES.items():
            if module == name:
                return frozenset([head])
        if module == LABEL_HEADS:
            return frozenset([rest[0]])
        if parameter.startswith(f"{self._own_output_layer}."):
            return self._names_of_first
        of_labels = self._names_of_first.union(self._later_label_heads)
        return of_labels | {"span"} if self._shares_hidden_layer else of_labels


def _hidden_layer(hf_model: Any, states: Tensor) -> tuple[Tensor, nn.Module | None]:
    """What the architecture's classifier makes of `states`, and the dropout that follows."""
    encoder = hf_model.base_model
    match hf_model.config.model_type:
        case decoder if decoder in DECODERS:
            return states, None
        case "bert" | "rembert":
            return encoder.pooler(states[:, None]), hf_model.dropout
        case "albert":
            return encoder.pooler(states).tanh(), hf_model.dropout
        case "deberta-v2":
            return hf_model.pooler(states[:, None]), hf_model.dropout
        case "distilbert":
            return hf_model.pre_classifier(states).relu(), hf_model.dropout
        case "modernbert":
            return hf_model.head(states), hf_model.drop
    classifier = hf_model.classifier
    activation = getattr(classifier, "activation", Tensor.tanh)
    return activation(classifier.dense(classifier.dropout(states))), classifier.dropout


def in_encoder(hf_model: Any, parameter: str) -> bool:
    """BERT's pooler is the hidden layer of its classifier, so it counts as part of a head."""
    return parameter.startswith(f"{hf_model.base_model_prefix}.") and ".pooler" not in parameter


def output_layer_name(hf_model: Any) -> str:
    """The last layer of the architecture's own classifier."""
    added = (LABEL_HEADS, *HEAD_MODULES.values())
    return [
        name
        for name, module in hf_model.named_modules()
        if isinstance(module, nn.Linear)
        and module.out_features == hf_model.config.num_labels
        and name.partition(".")[0] not in added
    ][-1]


def with_prototypes(
    weights: MutableMapping[str, Tensor], layer: str, prototypes: Tensor, scale: float = 1.0
) -> MutableMapping[str, Tensor]:
    """`weights`, with the output `layer` set to choose the nearest prototype.

    That rule is linear in the embedding x: it picks the largest 2 mu . x - |mu|^2.
    """
    matrix, bias = 2 * scale * prototypes, -scale * prototypes.square().sum(-1)
    changed = copy.copy(weights)
    # Subtracting the mean over classes changes no prediction, and keeps precision in bf16.
    changed[f"{layer}.weight"] = matrix - matrix.mean(0)
    changed[f"{layer}.bias"] = bias - bias.mean()
    return changed
