"""Non-blocking copies of NumPy arrays to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 256  # in bytes


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without blocking.

    It is pinned first, because a copy from pageable memory waits for all queued GPU work.
    """
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph would replay this copy from the host with old values")
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class InputBuffer:
    """Tensors that keep their place on the device, and that one copy from the host fills."""

    def __init__(self, like: Sequence[Tensor], device: torch.device) -> None:
        sizes = [-(-one.nbytes // _ALIGNMENT) * _ALIGNMENT for one in like]
        self._starts = np.cumsum([0, *sizes[:-1]]).tolist()
        self._bytes = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        self.tensors = self._views(self._bytes, like)

    def fill(self, values: Sequence[Tensor]) -> None:
        """Send host tensors, with the shapes and types of `tensors`, without blocking."""
        on_host = torch.empty(len(self._bytes), dtype=torch.uint8, pin_memory=self._bytes.is_cuda)
        torch.foreach.copy_(self._views(on_host, values), list(values))
        self._bytes.copy_(on_host, non_blocking=True)

    def _views(self, memory: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        return [
            memory[start : start + one.nbytes].view(one.dtype).view(one.shape)
            for start, one in zip(self._starts, like, strict=True)
        ]
