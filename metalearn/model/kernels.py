"""Which route the encoder takes on a device."""

import torch

from metalearn.config.settings import Kernels
from metalearn.errors import UserError

_FIRST_WITH_BF16 = (8, 0)


def choose_kernels(asked: Kernels, device: torch.device, dtype: torch.dtype, shards: int = 1) -> Kernels:
    nvidia = device.type == "cuda" and torch.version.cuda is not None
    recent = nvidia and torch.cuda.get_device_capability(device) >= _FIRST_WITH_BF16
    if asked in ("varlen", "graphs") and not (recent or (nvidia and dtype == torch.float32)):
        raise UserError(f"kernels={asked} needs an NVIDIA GPU, and for bf16 one from Ampere on")
    if asked != "auto":
        return asked
    # ZeRO moves the weights and hooks into each module's backward pass, and a graph can hold neither.
    return "packed" if not recent else "graphs" if shards == 1 else "varlen"
