"""What a step logs: its losses by task, and its work."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from metalearn.engine.loss_scale import LossScaler
from metalearn.engine.world import World


class Totals:
    """Sums that build up during a step. The losses stay on the device until it ends."""

    def __init__(self, tasks: Sequence[str], world: World) -> None:
        self._tasks, self._world = tasks, world
        self.losses = torch.zeros(2, len(tasks), device=world.device)
        """For each task, the sum of its losses and their number."""
        self._work = np.zeros(2, int)

    def add_work(self, pairs: int, tokens: int) -> None:
        self._work += pairs, tokens

    def add_losses(self, tasks: Tensor, losses: Tensor, counted: Tensor) -> None:
        """Each has a value for every example. `losses` must be 0 where one is not `counted`."""
        self.losses.index_add_(1, tasks, torch.stack([losses.detach(), counted.float()]))

    def add_loss(self, task: int, loss: Tensor) -> None:
        total = torch.stack([loss.detach(), torch.ones_like(loss)])
        self.losses[:, task] += total.to(self.losses.device)

    def take(self, scaler: LossScaler) -> dict[str, float]:
        """All ranks' sums since the last call. One host read gets them and `scaler`'s overflows."""
        on_device = torch.cat([self.losses.flatten(), scaler.overflows])
        mine = torch.cat([on_device.cpu().double(), torch.tensor(self._work)])
        self.losses.zero_()
        self._work.fill(0)
        *totals, overflows, pairs, tokens = self._world.sum(mine).tolist()
        losses, counts = np.reshape(totals, (2, -1)).tolist()
        by_task = zip(self._tasks, losses, counts, strict=True)
        return {
            "loss": sum(losses) / sum(counts),
            **{f"loss/{name}": loss / count for name, loss, count in by_task if count},
            "pairs": int(pairs),
            "tokens": int(tokens),
            **scaler.end_step(overflows),
        }
