"""Scoring in bf16 on a CPU, with each weight matrix laid out once as the kernel wants it, and not at every call."""

from typing import Any

import torch
from torch import Tensor, nn

_USUAL_TOKENS = 2048


class _PrepackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, gelu: bool) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(
            linear.weight.detach(), _USUAL_TOKENS
        )
        self._bias, self._then, self._form = (
            linear.bias.detach(),
            *(("gelu", "none") if gelu else ("none", "")),
        )

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            input, self._weight, self._bias, self._then, [], self._form
        )


def prepack(encoder: Any) -> None:
    """For a BERT-like encoder that will never be trained."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return
    for layer in encoder.encoder.layer:
        if encoder.config.hidden_act == "gelu":
            layer.intermediate = _PrepackedLinear(layer.intermediate.dense, gelu=True)
        for name, module in list(layer.named_modules()):
            if isinstance(module, nn.Linear):
                layer.set_submodule(name, _PrepackedLinear(module, gelu=False))
