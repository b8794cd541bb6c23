"""How much one pass may hold: when to recompute activations, and how many tasks may share it."""

import os
from typing import Any

lazy import torch

from metalearn.config.settings import Memory
lazy from metalearn.engine.world import World

# Values that a layer keeps for each token and hidden unit, with dropout and attention's weights.
_KEPT_PER_HIDDEN_UNIT = 32
_SHARE_OF_MEMORY = 0.25

MOST_SIDE_BY_SIDE = 8
"""The most LoRA tasks in one pass. Each holds its own adapters, heads and Adam state."""
MOST_SHARED_TOKENS = {"cpu": 1024, "cuda": 16384}
"""Their most tokens. With this many, a product runs at the device's full rate."""


def most_tokens_kept(memory: Memory, config: Any, dtype: torch.dtype, world: World) -> float:
    """Return the most tokens for which a rank keeps activations. It is the same on every rank.

    With more tokens, activations are recomputed in the backward pass.
    """
    if memory.recompute != "auto":
        return 0 if memory.recompute else float("inf")
    token = activation_values(config.hidden_size, config.num_hidden_layers) * dtype.itemsize
    return activation_budget(float(world.each(device_bytes(world.device)).min())) / token


def device_bytes(device: torch.device) -> int:
    """A GPU's memory, or a rank's share of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return host_memory // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def activation_values(width: int, layers: int) -> int:
    """How many values the backward pass needs of each token, without recomputation."""
    return _KEPT_PER_HIDDEN_UNIT * width * layers


def activation_budget(device_bytes: float) -> float:
    """The bytes of activations above which `memory.recompute=auto` starts."""
    return _SHARE_OF_MEMORY * device_bytes
