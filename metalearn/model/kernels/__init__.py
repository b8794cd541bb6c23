"""Which route the encoder takes on a device."""

import torch

from metalearn.config.settings import Kernels
from metalearn.errors import UserError

_AMPERE = (8, 0)


def choose_kernels(
    asked: Kernels, device: torch.device, dtype: torch.dtype, shards: int = 1
) -> Kernels:
    if asked in ("varlen", "graphs") and not has_flash_attention(device, dtype):
        raise UserError(f"kernels={asked} needs bf16, and an NVIDIA GPU from Ampere on")
    if asked != "auto":
        return asked
    if not has_flash_attention(device, dtype):
        return "packed"
    # ZeRO moves the weights and hooks each module's backward pass, which a graph cannot capture.
    return "graphs" if shards == 1 else "varlen"


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    nvidia = device.type == "cuda" and torch.version.cuda is not None
    return (
        nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device) >= _AMPERE
    )
