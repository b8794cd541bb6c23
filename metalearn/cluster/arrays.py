"""Arranging stages into job arrays that respect their order, the site's array limit and a bound on running jobs."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Array:
    stages: list[str]
    ranks: int
    parent: str | None
    """The stage that must succeed first."""
    at_once: int
    after: list[int] = field(default_factory=list)
    """Earlier arrays that must have ended, well or not, for there to be room."""


def arrange(
    parents: Mapping[str, str | None], ranks: Mapping[str, int], max_jobs: int, max_size: int
) -> list[Array]:
    """`parents` gives, for each stage to submit, the unfinished stage that it waits for.

    An array's elements share one dependency and one shape, so there is an array for each parent and rank count.
    """
    groups: dict[tuple[str | None, int], list[str]] = {}
    for name in sorted(parents, key=lambda name: parents[name] is not None):
        groups.setdefault((parents[name], ranks[name]), []).append(name)
    arrays = [
        Array(list(part), size, parent, at_once=max_jobs)
        for (parent, size), names in groups.items()
        for part in itertools.batched(names, max_size, strict=False)
    ]
    children = Counter(parents.values())
    if sum(name not in children for name in parents) > max_jobs:
        first = [index for index, array in enumerate(arrays) if array.parent is None]
        _share_lanes(arrays, first, [], max_jobs)
        _share_lanes(arrays, list(range(len(first), len(arrays))), first, max_jobs)
    return arrays


def _share_lanes(arrays: list[Array], members: list[int], before: list[int], max_jobs: int) -> None:
    """SLURM bounds each array alone. So deal the arrays to lanes that share the bound, each taking one at a time."""
    lanes = min(max_jobs, len(members))
    for place, index in enumerate(members):
        lane = place % lanes
        arrays[index].at_once = max_jobs // lanes + (lane < max_jobs % lanes)
        # All the lane's earlier arrays: one whose parent failed ends at once, and holds nothing back.
        arrays[index].after = [*before, *members[lane:place:lanes]]
