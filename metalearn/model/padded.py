"""Any other encoder, through its own forward pass on a batch padded to its longest sequence."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from metalearn.data.corpus import Batch


def classify_padded(stock: Any, output_layer: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """What enters the output layer, and the logits."""
    real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
    if getattr(stock.config, "summary_type", None) == "last":  # its head reads the last position
        real = real[:, ::-1]

    def pad(values: np.ndarray, filler: int) -> Tensor:
        padded = np.full(real.shape, filler)
        padded[real] = values
        return torch.from_numpy(padded).to(stock.device, non_blocking=True)

    inputs = {"input_ids": pad(batch.ids, padding_token(stock.config)), "attention_mask": pad(np.ones(1), 0)}
    if batch.types.any():
        inputs["token_type_ids"] = pad(batch.types, 0)
    seen: list[Tensor] = []
    with output_layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
        logits = stock(**inputs).logits
    return seen[-1], logits


def padding_token(config: Any) -> int:
    return getattr(config, "pad_token_id", None) or 0
