"""The ranks as task groups x shards. The ranks of a group are neighbours, and work on one batch together."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from metalearn.engine.world import World

_BUCKET = 2**23


class Mesh:
    def __init__(self, world: World, shards: int) -> None:
        self.world, self.shards, self.groups = world, shards, world.size // shards
        self.group, self.shard = divmod(world.rank, shards)
        self.bytes_summed = 0
        """What this rank has handed to `sum_over_groups`."""
        ranks = torch.arange(world.size).view(self.groups, shards)
        self.within_group, self.across_groups = (
            world.subgroup(ranks.tolist()),
            world.subgroup(ranks.T.tolist()),
        )

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        """The sum over this group's ranks. Gradients flow back through it to every one of them."""
        return tensor if self.shards == 1 else _Sum.apply(tensor, self.within_group)

    def sum_over_groups(self, tensors: Iterable[Tensor]) -> None:
        """Add up flat tensors, in place, over the ranks that hold the same shard."""
        if self.groups > 1:
            buckets = [bucket for tensor in tensors for bucket in tensor.split(_BUCKET)]
            self.bytes_summed += sum(bucket.nbytes for bucket in buckets)
            for work in [
                dist.all_reduce(bucket, group=self.across_groups, async_op=True)
                for bucket in buckets
            ]:
                work.wait()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradients[0], ctx.group), None
