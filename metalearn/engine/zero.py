"""The engine for a group of several ranks: DeepSpeed ZeRO.

All use of DeepSpeed's internals is in this file. Its public route to the master weights gathers
every parameter in turn. Its flat partitions let Reptile reset and all-reduce them shard by shard.
"""

import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
lazy import deepspeed
lazy from deepspeed.runtime.zero import partitioned_param_coordinator

from metalearn.config.settings import StageSettings
from metalearn.engine.allocator import return_freed_memory
from metalearn.engine.base import Engine, Piece
from metalearn.engine.loss_scale import LossScaler
from metalearn.engine.mesh import Mesh
from metalearn.engine.optimizer import (
    Moments,
    is_stepped,
    parameter_groups,
    use_gradient_as_first_moment,
)
from metalearn.engine.sharded import ReadPart, ShardedWeights
from metalearn.model.lora import is_adapted, merged_weight
from metalearn.model.network import Network, Weights
from metalearn.model.starting import StartingWeights
from metalearn.model.tensor_files import WHOLE

_BUCKET = 2**24


class ZeroEngine(Engine):
    """Shards the optimiser over a task group. `level` is the ZeRO stage: 1, 2 or 3."""

    def __init__(
        self,
        network: Network,
        start: StartingWeights,
        mesh: Mesh,
        settings: StageSettings,
        dtype: torch.dtype,
        level: int,
    ):
        super().__init__(network, mesh, settings)
        self._level, self._start = level, start
        self.scaler = LossScaler(dtype, mesh.world.device)
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._optimizer = torch.optim.AdamW(parameter_groups(network, settings), fused=True)
        if not self._keeps_first_moment:
            use_gradient_as_first_moment(self._optimizer)
        import_deepspeed(mesh.world.device)
        group, configuration = _GroupAsWorld(mesh), _configuration(settings, dtype, level)
        if level == 3:
            self._load_into_shards(group, configuration, dtype)
        self._deepspeed, self._zero, _, _ = deepspeed.initialize(
            model=network, optimizer=self._optimizer, mpu=group, config=configuration
        )
        self.forward = self._deepspeed
        if level == 3:
            self.weights = self._zero.fp32_partitioned_groups_flat
            pieces = self._pieces_of_each_parameter()
        else:
            self.weights = self._zero.single_partition_of_fp32_groups
            pieces = self._pieces_of_each_group()
        self._pieces = {names[parameter]: piece for parameter, piece in pieces}
        # DeepSpeed makes its master weights from ones already rounded to bf16.
        self.fill(self.weights, start.part)
        self.refresh()

    def _load_into_shards(
        self, group: _GroupAsWorld, configuration: dict[str, Any], dtype: torch.dtype
    ) -> None:
        """Left to itself, DeepSpeed puts the whole model on the device before it shards it."""
        return_freed_memory()
        sharder = deepspeed.zero.Init(
            module=torch.nn.Module(),  # given one, it turns on linear layers that keep no weights
            data_parallel_group=self.mesh.within_group,
            config_dict_or_path=configuration,
            dtype=dtype,
            mpu=group,
        )
        self._frozen = {}  # they are read again when a model is asked for
        for name, parameter in self.network.hf_model.named_parameters():
            parameter.data = self._start.whole(name).to(dtype)
            sharder._convert_to_zero_parameters([parameter])
        self.network.to(self.mesh.world.device)  # its buffers

    def read_model(self, read: ReadPart) -> Weights:
        if self._level < 3:
            return super().read_model(read)

        def unmerged(name: str, part: slice = WHOLE) -> Tensor:
            return (read if self.is_trained(name) else self._start.part)(name, part)

        def whole(name: str) -> Tensor:
            return unmerged(name).view(self.all_shapes[name])

        def merged(name: str, part: slice) -> Tensor:
            if is_adapted(self.network.hf_model, name):
                return merged_weight(self.network.hf_model, name, whole).flatten()[part]
            return unmerged(name, part)

        return ShardedWeights(self.mesh.world, self.all_shapes, merged)

    def step(self, loss: Tensor, lr: float, head: str) -> None:
        def pass_over_other_heads(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            for group in optimizer.param_groups:
                if not is_stepped(group, [head]):
                    for flat in group["params"]:
                        flat.grad = None

        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_factor"]
        with self._optimizer.register_step_pre_hook(pass_over_other_heads):
            self._backward(loss, last=True)
        # DeepSpeed skips a step whose gradient is not finite. Outside fp16, that must show.
        if self.scaler.enabled:
            self.scaler.count(bool(self._zero.overflow))
        elif self._zero.overflow:
            for weights, *_ in self.changing():
                weights.fill_(torch.nan)

    def accumulate(self, loss: Tensor) -> None:
        self._backward(loss, last=False)

    def _backward(self, loss: Tensor, last: bool) -> None:
        if self.scaler.enabled:  # its own scale would differ between task groups
            self._zero.override_loss_scale(self.scaler.scale)
        self._deepspeed.set_gradient_accumulation_boundary(last)
        self._deepspeed.backward(loss * self.mesh.shards)  # DeepSpeed takes the mean over ranks
        self._deepspeed.step()  # which updates only after the last

    def use_moments(self, moments: Moments) -> None:
        for index, flat in enumerate(self.weights):
            first = {"exp_avg": moments.first[index]} if moments.first else {}
            others = {"step": moments.steps[index], "exp_avg_sq": moments.second[index]}
            self._optimizer.state[flat] = first | others

    @torch.no_grad()
    def refresh(self) -> None:
        if self._level < 3:
            self._zero.update_lp_params()
            return
        self._deepspeed.empty_partition_cache()
        for working, master in zip(
            self._zero.fp16_partitioned_groups_flat, self.weights, strict=True
        ):
            working.copy_(master)

    def close(self) -> None:
        self._deepspeed.destroy()

    def _pieces_of_each_group(self) -> Iterator[tuple[Tensor, Piece]]:
        """ZeRO 1 and 2 lay a group's parameters end to end, and cut that into equal shards."""
        for index, flat in enumerate(self.weights):
            low = self.mesh.shard * len(flat)
            parameters = self._zero.round_robin_bit16_groups[index]
            for parameter, offset in zip(
                parameters, self._zero.round_robin_bit16_offsets[index], strict=True
            ):
                start, end = max(offset, low), min(offset + parameter.numel(), low + len(flat))
                if start < end:
                    in_flat = slice(start - low, end - low)
                    in_parameter = slice(start - offset, end - offset)
                    yield parameter, Piece(index, in_flat, in_parameter)

    def _pieces_of_each_parameter(self) -> Iterator[tuple[Tensor, Piece]]:
        """ZeRO 3 cuts each parameter into equal shards, and lays this rank's end to end."""
        for index, parameters in enumerate(self._zero.fp16_groups):
            offset = 0
            for parameter in parameters:
                size = parameter.partition_numel()
                start = self.mesh.shard * size
                end = min(start + size, parameter.ds_numel)
                if start < end:
                    in_flat = slice(offset, offset + end - start)
                    yield parameter, Piece(index, in_flat, slice(start, end))
                offset += size


class _GroupAsWorld:
    """Tells DeepSpeed to be data-parallel over one task group, with no model parallelism."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._alone = mesh.world.subgroup([[rank] for rank in range(mesh.world.size)])

    def get_data_parallel_group(self) -> Any:
        return self._mesh.within_group

    def get_data_parallel_world_size(self) -> int:
        return self._mesh.shards

    def get_data_parallel_rank(self) -> int:
        return self._mesh.shard

    def get_model_parallel_group(self) -> Any:
        return self._alone

    def get_model_parallel_world_size(self) -> int:
        return 1

    def get_model_parallel_rank(self) -> int:
        return 0


def import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed reads these variables as it loads, so nothing else may be the first to use it."""
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ["LOCAL_RANK"] = str(
        device.index if device.type == "cuda" else os.environ.get("LOCAL_RANK", 0)
    )
    warnings.filterwarnings(
        "ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning, r"deepspeed|torch"
    )
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Otherwise it spends 40 s compiling an operator that we never call.
    deepspeed.ops.__compatible_ops__ = {}
    if device.type == "cpu":  # torch has fp16 on any CPU, which lets the tests run it
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    # This check of ZeRO 3 spans the world, and would hang: task groups do not step in time with
    # each other.
    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None
    return deepspeed


def _configuration(settings: StageSettings, dtype: torch.dtype, level: int) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,  # required, but used only in DeepSpeed's own reports
        "gradient_clipping": settings.clip,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1},
        "zero_optimization": {
            "stage": level,
            "sub_group_size": 2**62,  # one flat tensor for each parameter group
            "reduce_bucket_size": _BUCKET,
            "allgather_bucket_size": _BUCKET,
            # By default, up to a billion parameters stay gathered between their uses.
            "stage3_max_live_parameters": 4 * _BUCKET,
            "stage3_max_reuse_distance": 4 * _BUCKET,
            "stage3_prefetch_bucket_size": _BUCKET,
        },
    }
