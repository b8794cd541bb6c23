"""AdamW as every engine runs it: its parameter groups, their settings, and its state."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metalearn.config.settings import StageSettings
from metalearn.model.layers import rate_factors
from metalearn.model.network import Network

_BETA2 = 0.999
BLOCK = 256
"""In the plain engine each parameter starts a new block of this many weights, which aligns it."""

Flat = list[Tensor]
"""A number for each of this rank's master weights, as one flat tensor for each parameter group."""
State = dict[str, Flat | Tensor]
"""What a checkpoint holds: sharded buffers, and small tensors that every rank has whole."""
ParameterGroup = dict[str, Any]
"""As torch.optim takes one, with two keys of ours: `heads` and `lr_factor`."""


@dataclass(frozen=True)
class Moments:
    """Adam's running averages, and how many steps each parameter group has taken."""

    first: Flat
    """Empty with `adam_beta1=0`, where the first moment is the gradient itself."""
    second: Flat
    steps: Tensor
    touched: list[np.ndarray] = field(default_factory=list)
    """Whether each block has had a gradient since `reset`. Empty if there has been no reset."""

    def named(self, prefix: str) -> State:
        first: State = {f"{prefix}-first": self.first} if self.first else {}
        return first | {f"{prefix}-second": self.second, f"{prefix}-steps": self.steps}

    def reset(self) -> None:
        torch.foreach.zero_([*self.first, *self.second, self.steps])
        self.touched[:] = [np.zeros(len(flat) // BLOCK, bool) for flat in self.second]

    def moving_blocks(self, has_gradient: list[np.ndarray]) -> list[np.ndarray] | None:
        """Note a step's gradient. Returns the blocks that it can move, or None if any may move."""
        if not self.touched:
            return None if self.first else has_gradient
        for touched, now in zip(self.touched, has_gradient, strict=True):
            touched |= now
        return self.touched


def parameter_groups(network: Network, settings: StageSettings) -> list[ParameterGroup]:
    """The trained parameters, grouped by the heads that use them, their decay and their rate."""
    hf_model = network.hf_model
    factors = rate_factors(hf_model, settings.layer_decay) if settings.layer_decay < 1 else {}
    of_heads: dict[frozenset[str] | None, float] = {
        frozenset([head]): factor for head, factor in settings.head_lr_factors().items()
    }
    groups: dict[tuple[frozenset[str] | None, bool, float], list[Tensor]] = {}
    for name, parameter in hf_model.named_parameters():
        if parameter.requires_grad:
            heads = network.heads.users_of(name)
            factor = of_heads.get(heads, factors.get(name, 1.0))
            groups.setdefault((heads, parameter.ndim > 1, factor), []).append(parameter)
    return [
        {
            "params": members,
            "heads": heads,
            "lr_factor": factor,
            "betas": (settings.adam_beta1, _BETA2),
            "eps": settings.adam_epsilon,
            "weight_decay": settings.weight_decay if is_matrix else 0.0,
        }
        for (heads, is_matrix, factor), members in groups.items()
    ]


def is_stepped(group: ParameterGroup, heads: Collection[str]) -> bool:
    """Whether a step on these heads moves the group.

    As in plain torch, an unused head gets no gradient. A zero one would let momentum move it.
    """
    return group["heads"] is None or not group["heads"].isdisjoint(heads)


def use_gradient_as_first_moment(optimizer: torch.optim.AdamW) -> None:
    """Let an optimiser with beta1 = 0 step without a first moment in its state."""

    def set_first_moments(to_gradient: bool) -> None:
        for group in optimizer.param_groups:
            for flat in group["params"]:
                optimizer.state[flat]["exp_avg"] = flat.grad if to_gradient else None

    optimizer.register_step_pre_hook(lambda *_: set_first_moments(to_gradient=True))
    optimizer.register_step_post_hook(lambda *_: set_first_moments(to_gradient=False))
