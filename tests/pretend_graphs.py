"""Stand-ins for CUDA graphs and FlashAttention, on the CPU or the pretend accelerator.

Like a CUDA graph, a pretend one repeats its operations on the same memory and runs no other
Python, so whatever came from the host keeps its first value. It says nothing about CUDA's streams
or memory pools.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from metalearn.model.kernels import choice, recorder, varlen
from metalearn.model.kernels.dropout import Dropout
from tests import pretend
lazy from tests.test_kernels import attention_under_a_mask


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        if operation.overloadpacket.__name__ in pretend.READING:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*arguments, **options or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            call = tree_map_only(torch.Tensor, torch.detach, (arguments, options or {}, result))
            self._calls.append((operation, *call))
        return result

    def replay(self):
        launches = pretend.counts.operations + 1
        for operation, arguments, options, result in self._calls:
            results = tree_leaves(result), tree_leaves(operation(*arguments, **options))
            for old, new in zip(*results, strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        pretend.counts.operations = launches


class PretendRecorder:
    def has_room(self):
        return True

    def warm_up(self, function):
        with torch.random.fork_rng([]):
            return function()

    def capture(self, function):
        with torch.random.fork_rng([]), _Recording() as recording:
            result = function()
        return recording.replay, result


@contextmanager
def pretending():
    """Within this, `kernels=graphs` runs without a GPU, and in any precision."""
    with (
        patch.object(recorder, "Recorder", PretendRecorder),
        patch.object(varlen, "fused_attention", attention_under_a_mask),
        patch.object(choice, "has_flash_attention", lambda *_: True),
        patch.object(Dropout, "forward", torch.nn.Dropout.forward),  # ours draws on the host
    ):
        yield
