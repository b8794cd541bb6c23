"""Faster bf16 inference on a CPU: weights are reordered for oneDNN once, not at every call."""

from typing import Any

import torch
from torch import Tensor, nn

from metalearn.model.kernels.families import WITH_BERT_LAYERS

_USUAL_TOKENS = 2048


class _PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, gelu: bool) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(
            linear.weight.detach(), _USUAL_TOKENS
        )
        self._bias = None if linear.bias is None else linear.bias.detach()
        self._activation = "gelu" if gelu else "none"
        self._approximation = "none" if gelu else ""

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            input, self._weight, self._bias, self._activation, [], self._approximation
        )


def prepack(encoder: Any) -> None:
    """Replace a packed encoder's linear layers with prepacked ones, which cannot be trained."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    if encoder.config.model_type in WITH_BERT_LAYERS and encoder.config.hidden_act == "gelu":
        for layer in encoder.encoder.layer:
            layer.intermediate = _PrepackedLinear(layer.intermediate.dense, gelu=True)
    for name, module in list(encoder.named_modules()):
        if type(module) is nn.Linear and not name.startswith("pooler"):
            encoder.set_submodule(name, _PrepackedLinear(module, gelu=False))
