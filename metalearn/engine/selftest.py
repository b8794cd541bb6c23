"""A quick proof that ranks can reach each other on their devices."""

import platform
from typing import Any

import torch

from metalearn.engine.mesh import Mesh
from metalearn.engine.world import World, resolve_precision
from metalearn.engine.zero import import_deepspeed
from metalearn.errors import UserError


def check_collectives(world: World) -> dict[str, Any]:
    import_deepspeed(world.device)
    dtype = resolve_precision("auto", world)
    total = Mesh(world, world.size).sum_over_shards(
        torch.full((1024,), world.rank + 1.0, device=world.device)
    )
    if world.any(bool((total != world.size * (world.size + 1) / 2).any())):
        raise UserError(f"an all-reduce gave a wrong sum on {platform.node()}")
    return {
        "ranks": world.size,
        "device": world.device_name,
        "precision": str(dtype).removeprefix("torch."),
    }
