"""A pretend accelerator, for machines that have none.

Its tensors are plain torch tensors on another device, whose memory and arithmetic are the CPU's.
As on a GPU, it is an error to mix them with host tensors or to give them to NumPy. It counts its
operations, and the times that the host would wait for it. It says nothing about CUDA's own kernels,
graphs or NCCL.

Install it before the first backward pass, in a process of its own: torch cannot forget a device.
"""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from metalearn.engine import plain, scoring, side_by_side

NAME = "pretend"
_KEY, _CPU = "PrivateUse1", torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The host needs their values, or the size of their result.
READING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive"),
}


@dataclass
class Counts:
    """What has happened on the device since `reset`."""

    operations: int = 0
    host_reads: int = 0
    """Values read back, and blocking copies to the device. Each waits for all queued work."""

    def reset(self):
        self.operations = self.host_reads = 0


counts = Counts()
largest_tensor = float("inf")
"""In bytes. Asking for more runs out of memory."""


@functools.cache
def install():
    """Register the device with torch, and return it."""
    _setup_privateuseone_for_python_backend(NAME)
    torch.get_device_module(NAME).get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    install.library = library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and _needs_kernel(name):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if operation.is_view or packet == "set_":  # these touch no values
                library.impl(operation, functools.partial(operation.redispatch, _CPU), _KEY)
            else:
                library.impl(operation, _kernel(operation, packet), _KEY)
    library.impl("_copy_from", _copy, _KEY)
    for key in (_KEY, f"Autograd{_KEY}"):  # as with CUDA, `parameter.data = ` may change device
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)
    # `deepcopy` would otherwise ask for an allocator, which a device written in Python cannot have.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _storage(clone(storage.on_host)) if storage.device.type == NAME else clone(storage)
    )
    for by_device in (plain._CHUNK, scoring._BATCH_TOKENS, side_by_side.MOST_SHARED_TOKENS):
        by_device[NAME] = by_device["cuda"]
    return torch.device(NAME, 0)


def _needs_kernel(name):
    """Other operations are made of these. A `foreach` one is a single launch on a GPU."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    return has_kernel("CPU") or name.startswith(("aten::_foreach", "aten::convolution"))


def _kernel(operation, name):
    arguments = operation._schema.arguments
    written = {one.name for one in arguments if one.alias_info and one.alias_info.is_write}
    names = [one.name for one in arguments]
    tensors = [one.name for one in arguments if isinstance(one.type, torch.TensorType)]

    def run(*positional, **keywords):
        given = dict(zip(names, positional, strict=False)) | keywords
        _check_devices(name, given)
        counts.operations += not name.startswith(("empty", "resize"))
        counts.host_reads += _waits(name, given)
        hosted = {key: each_tensor(on_host, value) for key, value in given.items()}
        if hosted.get("device") is not None:
            hosted["device"] = torch.device("cpu")
        # In `x % 2`, the number comes as it is, and only another overload takes that.
        has_number = any(isinstance(given[key], int | float) for key in tensors)
        result = (operation.overloadpacket if has_number else operation)(
            *(hosted[key] for key in names[: len(positional)]),
            **{key: hosted[key] for key in keywords},
        )
        same = {}
        for key in written:
            if isinstance(tensor := given.get(key), Tensor):  # it may have been resized
                same[id(hosted[key])] = _pointing_at(hosted[key], tensor)
        return each_tensor(
            lambda one: same[id(one)] if id(one) in same else _on_device(one), result
        )

    return run


def _check_devices(name, given):
    """CUDA takes nothing from the host but scalars and indices."""
    for key, value in given.items():
        if name in _INDEXING and key == "indices":
            continue
        for one in _tensors(value):
            if one.is_cpu and (one.dim() or (key == "self" and name.endswith("_"))):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} has its "
                    f"`{key}` on the CPU"
                )


def _waits(name, given):
    if name in _INDEXING:
        return any(one.is_cpu or one.dtype == torch.bool for one in _tensors(given["indices"]))
    return name in READING or (name == "repeat_interleave" and not given.get("output_size"))


def _copy(source, target, non_blocking=False):
    counts.operations += 1
    counts.host_reads += target.is_cpu or (source.is_cpu and not non_blocking)
    on_host(target).copy_(on_host(source))
    return target


def _tensors(value):
    values = value if isinstance(value, list | tuple) else [value]
    return [one for one in values if isinstance(one, Tensor)]


def each_tensor(function, value):
    if isinstance(value, list | tuple):
        return type(value)([each_tensor(function, one) for one in value])
    return function(value) if isinstance(value, Tensor) else value


def on_host(tensor):
    """A CPU tensor on the same memory."""
    if tensor.is_cpu:
        return tensor
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(
        tensor.untyped_storage().on_host, *layout
    )


def _on_device(host):
    if host.nbytes > largest_tensor:
        raise torch.OutOfMemoryError(f"out of memory. Tried to allocate {host.nbytes} bytes")
    return _pointing_at(host, torch._C._acc.create_empty_tensor((0,), host.dtype))


def _pointing_at(host, tensor):
    """Make a tensor of the device use the memory of a CPU tensor."""
    memory = host.untyped_storage()
    storage = tensor.untyped_storage()
    if getattr(storage, "on_host", None) is not memory or storage.data_ptr() != memory.data_ptr():
        storage = _storage(memory)
    layout = host.storage_offset(), host.shape, host.stride()
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, tensor, storage, *layout
    )


def _storage(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.on_host = memory  # which also keeps it alive
    return storage
