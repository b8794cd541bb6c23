"""How high each parameter lies in the encoder, for freezing layers and for rates that fall with depth."""

from typing import Any

from torch import nn

from metalearn.errors import UserError


def heights(hf_model: Any) -> dict[str, int]:
    """By parameter: 0 before the layers, 1 in the first layer and so on, and one more than the last for the heads."""
    count, encoder = hf_model.config.num_hidden_layers, hf_model.base_model
    stacks = [
        one for one in encoder.modules() if isinstance(one, nn.ModuleList) and len(one) == count
    ]
    found = {
        one: height
        for stack in stacks
        for height, layer in enumerate(stack, 1)
        for one in layer.parameters()
    }
    if not found:
        raise UserError(
            f"frozen_layers and layer_decay need separate layers, which {hf_model.config.model_type} has not"
        )
    for parameter in encoder.parameters():
        if parameter in found:
            break
        found[parameter] = 0
    return {
        name: found.get(parameter, count + 1) for name, parameter in hf_model.named_parameters()
    }


def freeze(hf_model: Any, layers: int) -> None:
    """Autograd then stops above these layers, which saves two thirds of their work."""
    for name, height in heights(hf_model).items():
        hf_model.get_parameter(name).requires_grad_(
            height > min(layers, hf_model.config.num_hidden_layers)
        )


def rate_factors(hf_model: Any, decay: float) -> dict[str, float]:
    """By parameter: 1 for the heads, and `decay` times the factor above it for each layer and for the embeddings."""
    return {
        name: decay ** (hf_model.config.num_hidden_layers + 1 - height)
        for name, height in heights(hf_model).items()
    }
