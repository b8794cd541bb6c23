"""Which encoder layer each parameter is in, for freezing and layer-wise learning-rate decay."""

from typing import Any

from torch import nn

from metalearn.errors import UserError


def heights(hf_model: Any) -> dict[str, int]:
    """Map each parameter's name to its layer: 0 for embeddings, 1 to n, and n + 1 for the heads."""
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
            "frozen_layers and layer_decay need separate layers, "
            f"which {hf_model.config.model_type} has not"
        )
    for parameter in encoder.parameters():
        if parameter in found:
            break
        found[parameter] = 0
    return {
        name: found.get(parameter, count + 1) for name, parameter in hf_model.named_parameters()
    }


def freeze(hf_model: Any, layers: int) -> None:
    """Freeze the embeddings and the lowest `layers` layers.

    The backward pass then stops above them, which saves two thirds of their work.
    """
    for name, height in heights(hf_model).items():
        hf_model.get_parameter(name).requires_grad_(
            height > min(layers, hf_model.config.num_hidden_layers)
        )


def rate_factors(hf_model: Any, decay: float) -> dict[str, float]:
    """Map each parameter's name to a factor for its learning rate.

    It is 1 for the heads, and is multiplied by `decay` at each layer down to the embeddings.
    """
    return {
        name: decay ** (hf_model.config.num_hidden_layers + 1 - height)
        for name, height in heights(hf_model).items()
    }
