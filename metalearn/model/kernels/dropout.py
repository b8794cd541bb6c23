"""Dropout whose masks are cheap to draw on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16


class Dropout(nn.Dropout):
    """Dropout with faster CPU masks, whose rate is rounded to a multiple of 1/65536.

    torch draws a CPU mask one element at a time. This gets four from each random 64-bit word.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0 or input.device.type != "cpu":
            return super().forward(input)
        dropped = min(round(self.p * _LEVELS), _LEVELS - 1)
        seed = int(torch.randint(2**62, ()))  # so that torch's generator still decides every mask
        words = np.random.SFC64(seed).random_raw(-(-input.numel() // 4))
        keep = words.view(np.uint16)[: input.numel()] >= dropped
        mask = torch.from_numpy(keep.view(np.uint8)).view(input.shape).to(input.dtype)
        return (input * mask).mul_(_LEVELS / (_LEVELS - dropped))


def replace_dropout(model: nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, Dropout(module.p))
