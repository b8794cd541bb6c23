"""The arrangement of ranks into task groups and shards."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from metalearn.engine.world import World

_BUCKET = 2**23


class Mesh:
    """A grid of ranks, task groups x shards. A group's ranks are consecutive and share a batch."""

    def __init__(self, world: World, shards: int) -> None:
        self.world, self.shards = world, shards
        self.groups = world.size // shards
        self.group, self.shard = divmod(world.rank, shards)
        self.bytes_summed = 0
        """The bytes that this rank has all-reduced in `sum_over_groups`."""
        ranks = torch.arange(world.size).view(self.groups, shards)
        self.within_group = world.subgroup(ranks.tolist())
        self.across_groups = world.subgroup(ranks.T.tolist())

    def sum_over_shards(self, tensor: Tensor) -> Tensor:
        """The sum over this group's ranks. Gradients flow back through it to every one of them."""
        return tensor if self.shards == 1 else _Sum.apply(tensor, self.within_group)

    def sum_over_groups(self, tensors: Iterable[Tensor]) -> None:
        """Add up flat tensors, in place, over the ranks that hold the same shard."""
        if self.groups > 1:
            buckets = [bucket for tensor in tensors for bucket in tensor.split(_BUCKET)]
            self.bytes_summed += sum(bucket.nbytes for bucket in buckets)
            pending = [
                dist.all_reduce(bucket, group=self.across_groups, async_op=True)
                for bucket in buckets
            ]
            for work in pending:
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
