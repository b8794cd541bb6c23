"""LoRA (Hu et al. 2021): the encoder is frozen, and each matrix learns an update of low rank.

W' = W + scale * B A, where A is [rank, inputs] and B is [outputs, rank]. A and B are the matrix's
factors, and those of all matrices are the model's adapter.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metalearn.config.settings import Lora
from metalearn.errors import UserError
from metalearn.model.heads import in_encoder
from metalearn.model.layers import heights

FACTORS = "lora_A", "lora_B"


class LoraLinear(nn.Module):
    """Takes the place of a linear layer, whose `weight` and `bias` it keeps under those names."""

    def __init__(self, layer: Any, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self.lora_A, self.lora_B, self.scale = nn.Parameter(a), nn.Parameter(b), scale
        self.in_features, self.out_features = a.shape[1], b.shape[0]
        self.is_transposed = is_transposed(layer)

    def forward(self, input: Tensor) -> Tensor:
        return self.add_update(input, self.frozen_output(input))

    def frozen_output(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight.T if self.is_transposed else self.weight, self.bias)

    def add_update(self, input: Tensor, output: Tensor) -> Tensor:
        """Return the frozen layer's `output` for `input`, plus the low-rank term."""
        if input.ndim != 2:
            rows = input.reshape(-1, self.in_features), output.reshape(-1, self.out_features)
            return self.add_update(*rows).view(output.shape)
        return torch.addmm(output, F.linear(input, self.lora_A), self.lora_B.T, alpha=self.scale)


@dataclass(frozen=True)
class Adapter:
    """The factors A and B of each linear layer, by the layer's name. All have the same rank."""

    factors: dict[str, tuple[Tensor, Tensor]]
    scale: float

    @property
    def rank(self) -> int:
        return max(len(a) for a, _ in self.factors.values())

    def merge_into(self, name: str, layer: Any, beyond: int = 0) -> None:
        """Add a layer's update to its weight, without the first `beyond` rows of A."""
        a, b = self.factors[name]
        if len(a) > beyond:
            update = a[beyond:], b[:, beyond:], self.scale, is_transposed(layer)
            layer.weight.data = with_update(layer.weight.data, *update)

    def resized(self, name: str, rank: int, scale: float) -> tuple[Tensor, Tensor]:
        """New copies of a layer's factors, cut or padded with zeros to `rank`, for this `scale`."""
        a, b = self.factors[name]
        more = rank - len(a)
        return F.pad(a, (0, 0, 0, more)).clone(), F.pad(b, (0, more)) * (self.scale / scale)


def add_lora(
    hf_model: Any,
    lora: Lora,
    seed: int,
    frozen_layers: int | None = None,
    earlier: Adapter | None = None,
) -> None:
    """Freeze the encoder, and give each matrix above `frozen_layers` factors to train.

    B starts at zero, so the model's outputs are unchanged. Given an `earlier` adapter of the
    model, the factors start as its own. Whatever they have no room for is merged in, and frozen.
    """
    for name, parameter in hf_model.named_parameters():
        if in_encoder(hf_model, name):
            parameter.requires_grad_(False)
    frozen = set()
    if frozen_layers is not None:
        frozen = {name for name, height in heights(hf_model).items() if height <= frozen_layers}
    for name, layer in adaptable_layers(hf_model).items():
        is_frozen = f"{name}.weight" in frozen
        if earlier:
            earlier.merge_into(name, layer, beyond=0 if is_frozen else lora.rank)
        if is_frozen:
            continue
        outputs, inputs = matrix_shape(layer)
        # peft's distribution. Each matrix has its own stream, whatever else is adapted.
        random = np.random.default_rng([seed, zlib.crc32(name.encode())])
        a = torch.tensor(random.uniform(-1, 1, (lora.rank, inputs)) / inputs**0.5).float()
        b = torch.zeros(outputs, lora.rank)
        if earlier:
            known, b = earlier.resized(name, lora.rank, lora.scale)
            a = known.where(known.any(1, keepdim=True), a)  # a row of zeros would never learn
        hf_model.set_submodule(name, LoraLinear(layer, a, b, lora.scale))


def trained_adapter(
    hf_model: Any, lora: Lora, weights: Mapping[str, Tensor], earlier: Adapter | None
) -> Adapter:
    """All that lies between the base `hf_model` and the `weights` that `add_lora` led to.

    That is the trained factors, what stayed frozen of the `earlier` adapter, and otherwise zeros.
    """
    rank, factors = max(lora.rank, earlier.rank if earlier else 0), {}
    for name, layer in adaptable_layers(hf_model).items():
        outputs, inputs = matrix_shape(layer)
        a, b = torch.zeros(rank, inputs), torch.zeros(outputs, rank)
        if earlier:
            a, b = earlier.resized(name, rank, lora.scale)
        if f"{name}.lora_A" in weights:
            a[: lora.rank], b[:, : lora.rank] = (weights[f"{name}.{one}"] for one in FACTORS)
        factors[name] = a, b
    return Adapter(factors, lora.scale)


def adaptable_layers(hf_model: Any) -> dict[str, Any]:
    """The encoder's linear layers by name, without those that only project the embeddings."""
    layers = {
        name: module
        for name, module in hf_model.named_modules()
        if _is_linear(module) and in_encoder(hf_model, name) and "embed" not in name
    }
    if not layers:
        raise UserError(
            f"LoRA adapts linear layers, and {hf_model.config.model_type} has none. Remove `lora`"
        )
    return layers


def is_adapted(hf_model: Any, name: str) -> bool:
    """Whether the parameter with this name is a matrix that has factors."""
    path, _, attribute = name.rpartition(".")
    return attribute == "weight" and isinstance(hf_model.get_submodule(path), LoraLinear)


def merged_weight(hf_model: Any, name: str, read: Callable[[str], Tensor]) -> Tensor:
    """The weight that `read` gives for `name`, plus its update if its layer has factors."""
    if not is_adapted(hf_model, name):
        return read(name)
    path = name.removesuffix(".weight")
    layer = hf_model.get_submodule(path)
    a, b = (read(f"{path}.{factor}") for factor in FACTORS)
    return with_update(read(name), a, b, layer.scale, layer.is_transposed)


def with_update(weight: Tensor, a: Tensor, b: Tensor, scale: float, transposed: bool) -> Tensor:
    """Return W + scale * B A, as a new tensor."""
    return weight.addmm(a.T, b.T, alpha=scale) if transposed else weight.addmm(b, a, alpha=scale)


def is_transposed(layer: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D"


def matrix_shape(layer: Any) -> tuple[int, int]:
    """A linear layer's numbers of outputs and inputs."""
    rows, columns = layer.weight.shape
    return (columns, rows) if is_transposed(layer) else (rows, columns)


def _is_linear(module: nn.Module) -> bool:
    """Other subclasses of nn.Linear may compute something else."""
    return type(module).__name__ in ("Linear", "FalconLinear", "Conv1D")
