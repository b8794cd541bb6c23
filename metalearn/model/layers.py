"""Which encoder layer each parameter is in, for freezing and layer-wise learning-rate decay."""

from typing import Any

from torch import nn

from metalearn.errors import UserError

# The norm of its relative embeddings, and the convolution that is added to its first layer.
_DEBERTA = {"encoder.LayerNorm": 0, "encoder.conv": 1}


def heights(hf_model: Any) -> dict[str, int]:
    """Map each parameter's name to its layer: 0 for embeddings, 1 to n, and n + 1 for the heads."""
    count, encoder = hf_model.config.num_hidden_layers, hf_model.base_model
    found: dict[nn.Parameter, int] = {}
    for stack in encoder.modules():
        if isinstance(stack, nn.ModuleList) and len(stack) == count:
            for height, layer in enumerate(stack, 1):
                for parameter in layer.parameters():
                    found.setdefault(parameter, height)  # a layer may hold such a list too
    if not found:
        raise UserError(
            "frozen_layers and layer_decay need separate layers, "
            f"which {hf_model.config.model_type} has not"
        )
    for parameter in encoder.parameters():
        if parameter in found:
            break
        found[parameter] = 0
    # These are defined after the layers, but are read by the first: relative positions, above all.
    by_name = _DEBERTA if hf_model.config.model_type.startswith("deberta") else {}
    for name, module in encoder.named_modules():
        if isinstance(module, nn.Embedding) or name in by_name:
            for parameter in module.parameters():
                found.setdefault(parameter, by_name.get(name, 0))
    return {
        name: found.get(parameter, count + 1) for name, parameter in hf_model.named_parameters()
    }


def freeze(hf_model: Any, layers: int) -> None:
    """Freeze the embeddings and the lowest `layers` layers.

    The backward pass then stops above them, which saves two thirds of their work.
    """
    for name, height in heights(hf_model).items():
        if height <= min(layers, hf_model.config.num_hidden_layers):
            hf_model.get_parameter(name).requires_grad_(False)


def rate_factors(hf_model: Any, decay: float) -> dict[str, float]:
    """Map each parameter's name to a factor for its learning rate.

    It is 1 for the heads, and is multiplied by `decay` at each layer down to the embeddings.
    """
    return {
        name: decay ** (hf_model.config.num_hidden_layers + 1 - height)
        for name, height in heights(hf_model).items()
    }
