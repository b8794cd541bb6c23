"""An estimate of the memory that each rank needs, term by term. It needs no torch.

    >>> estimate = stage_memory(stage, runtime, Device(40e9))
    >>> estimate.phases["step"].device["adam"], estimate.device, estimate.fits(40e9)

The terms count tensors. `gpu_bytes` and `host_bytes` add what the libraries take.
"""

import math
from dataclasses import dataclass

from metalearn.config.settings import Memory, Parallel, Runtime, StageSettings
from metalearn.engine.memory import (
    MOST_SHARED_TOKENS,
    MOST_SIDE_BY_SIDE,
    activation_budget,
    activation_values,
)
from metalearn.methods.maml import MamlSettings, ProtoMamlSettings
from metalearn.methods.reptile import ReptileSettings
from metalearn.methods.ridge import RidgeSettings
from metalearn.methods.supervised import SupervisedSettings
from metalearn.runs.shapes import Encoder
from metalearn.runs.workload import Workload
from metalearn.training.stage import Stage

Terms = dict[str, int]
"""Bytes, by what holds them."""

_FP32 = 4
# Assumed, not measured: CUDA's context with NCCL's buffers, and the allocator's unusable gaps.
_GPU_LIBRARIES, _FRAGMENTATION = 1_500_000_000, 1.1
_HOST_LIBRARIES = 4_000_000_000
# In parameters, as engine/zero.py configures them.
_ZERO_BUCKET, _ZERO_LIVE = 2**24, 2**26
# The tokens of a batch in engine/scoring.py, and the values that one holds for each hidden unit.
_SCORED_TOKENS, _SCORED_PER_HIDDEN_UNIT = {"cpu": 2048, "cuda": 32_768}, 12


@dataclass(frozen=True)
class Device:
    """What a rank computes on."""

    bytes: float
    """Its memory, which decides where `memory.recompute=auto` starts."""
    is_gpu: bool = True


@dataclass(frozen=True)
class Phase:
    """What a rank holds at the peak of one part of its job."""

    device: Terms
    host: Terms


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of the rank that holds the most, in each phase of a job."""

    phases: dict[str, Phase]

    @property
    def device(self) -> int:
        return max(sum(phase.device.values()) for phase in self.phases.values())

    @property
    def host(self) -> int:
        return max(sum(phase.host.values()) for phase in self.phases.values())

    @property
    def on_cpu(self) -> int:
        """The peak of a rank that has no GPU, and so keeps both in one memory."""
        return max(sum([*one.device.values(), *one.host.values()]) for one in self.phases.values())

    @property
    def gpu_bytes(self) -> int:
        """The memory that a GPU must have."""
        return math.ceil(self.device * _FRAGMENTATION) + _GPU_LIBRARIES

    def host_bytes(self, has_gpu: bool = True) -> int:
        """The host memory to ask for."""
        return (self.host if has_gpu else self.on_cpu) + _HOST_LIBRARIES

    def fits(self, gpu_bytes: float) -> bool:
        return self.gpu_bytes <= gpu_bytes

    def __or__(self, other: MemoryEstimate) -> MemoryEstimate:
        return MemoryEstimate(self.phases | other.phases)


def stage_memory(stage: Stage, runtime: Runtime, device: Device) -> MemoryEstimate:
    """Estimate a stage's whole job, under the layout and the `memory` settings of `runtime`."""
    encoder, precision = Encoder.read(stage.pretrained), stage.recipe.precision
    parallel, workload = runtime.parallel, Workload.of_stage(stage)
    training = training_memory(encoder, workload, precision, parallel, runtime.memory, device)
    return training | evaluation_memory(encoder, precision, parallel, device)


def training_memory(
    encoder: Encoder,
    workload: Workload,
    precision: str,
    parallel: Parallel,
    memory: Memory,
    device: Device,
) -> MemoryEstimate:
    """Estimate the phases `load`, `step`, `dev scoring` and `export`."""
    settings, size = workload.settings, _bytes_of(precision)
    shards = parallel.shards if workload.in_groups else parallel.ranks
    zero = parallel.zero if shards > 1 else 0
    table = encoder.table_for(workload.vocabulary)
    trained, frozen = _trained_and_frozen(encoder, table, settings)
    whole, part = trained + frozen, _FP32 * math.ceil(trained / shards)
    weight_shards = shards if zero == 3 else 1
    weights = {
        "master weights": part,
        # Without ZeRO, fp32 master weights are the working ones too.
        "working weights": size * trained // weight_shards if zero or size != _FP32 else 0,
        "frozen weights": size * frozen // weight_shards,
    }
    slots = math.ceil(workload.tasks / (parallel.ranks // shards))
    kept = weights | _method_state(settings, part, slots)
    if zero == 3:
        kept["gradient buffer"] = size * trained // shards
    elif not zero:
        is_functional = isinstance(settings, MamlSettings | RidgeSettings)
        if device.is_gpu or is_functional or _micro_batches(settings, memory) > 1:
            kept["gradient buffer"] = part
        if device.is_gpu and size != _FP32 and not is_functional and memory.recompute is not True:
            kept["CUDA graphs"] = size * trained
    step = _gradients(trained, size, shards, zero) | _adapted_weights(settings, trained, size)
    beside = _tasks_side_by_side(workload, slots, shards, memory, device)
    if beside > 1:  # each has its own trained weights and gradients, and one pass holds them all
        kept["other tasks' weights"] = (beside - 1) * (part + weights["working weights"])
        step["gradients"] *= beside
    step["activations"] = beside * _activations(encoder, workload, size, shards, memory, device)
    if zero == 3:  # the word table or the layers that ZeRO keeps at hand, and their gradients
        step["gathered weights"] = 2 * size * max(table, min(_ZERO_LIVE, whole))

    parts = parallel.ranks if zero == 3 else 1
    model = _FP32 * whole // parts
    host = {"frozen originals": 0 if zero == 3 else _FP32 * frozen, "best weights": model}
    scoring = _scoring(encoder, whole, table, size, parts, device)
    by_prototypes = getattr(settings, "predict", None) == "prototypes"
    if not (by_prototypes or isinstance(settings, ProtoMamlSettings)):
        del scoring["fp32 recheck"]  # on dev, only prototypes are made in fp32
    exported_table = 0 if settings.lora else _FP32 * encoder.table
    return MemoryEstimate(
        {
            "load": Phase(weights, {"starting weights": _FP32 * (table if zero == 3 else whole)}),
            "step": Phase(kept | step, host),
            "dev scoring": Phase(kept | scoring, host | {"current weights": model}),
            "export": Phase({}, {"best weights": model, "word table": exported_table}),
        }
    )


def evaluation_memory(
    encoder: Encoder, precision: str, parallel: Parallel, device: Device
) -> MemoryEstimate:
    """Estimate the phase `evaluation`, in which a finished model is run with all its tokens."""
    parts = parallel.ranks if parallel.zero == 3 else 1
    whole = encoder.parameters + encoder.width**2
    scoring = _scoring(encoder, whole, encoder.table, _bytes_of(precision), parts, device)
    return MemoryEstimate({"evaluation": Phase(scoring, {"weights": _FP32 * whole // parts})})


def _bytes_of(precision: str) -> int:
    """auto counts as 16 bits, which it is on a GPU."""
    return _FP32 if precision == "fp32" else 2


def _trained_and_frozen(encoder: Encoder, table: int, settings: StageSettings) -> tuple[int, int]:
    head, frozen = encoder.width**2, 0
    if settings.freezes_encoder:
        frozen = table + encoder.body
    elif settings.lora:
        adapted = max(0, encoder.layers - (settings.frozen_layers or 0))
        adapter = settings.lora.rank * encoder.matrix_sides * adapted // encoder.layers
        return adapter + head, table + encoder.body
    elif settings.frozen_layers is not None:
        layers = min(settings.frozen_layers, encoder.layers)
        frozen = table + encoder.body * layers // encoder.layers
    return table + encoder.body + head - frozen, frozen


def _method_state(settings: StageSettings, part: int, slots: int) -> Terms:
    """What lasts from step to step, given the bytes of a rank's `part` of the fp32 weights."""
    state = {"adam": settings.adam_moments * part, "average": part if settings.ema_decay else 0}
    if isinstance(settings, ReptileSettings):
        state |= {"theta": part, "delta": part, "velocity": part if settings.outer_momentum else 0}
        state["adam"] *= 1 if settings.adam_state == "reset" else slots
    return state


def _tasks_side_by_side(
    workload: Workload, slots: int, shards: int, memory: Memory, device: Device
) -> int:
    """How many of a rank's Reptile tasks may share a pass, which takes LoRA."""
    settings = workload.settings
    if not (settings.lora and isinstance(settings, ReptileSettings) and workload.in_groups):
        return 1
    if shards > 1 or memory.micro_batches > 1:
        return 1
    most_tokens = MOST_SHARED_TOKENS["cuda" if device.is_gpu else "cpu"]
    fitting = most_tokens // max(1, workload.pass_tokens)
    return max(1, min(slots, MOST_SIDE_BY_SIDE, fitting))


def _micro_batches(settings: StageSettings, memory: Memory) -> int:
    return memory.micro_batches if isinstance(settings, ReptileSettings | SupervisedSettings) else 1


def _gradients(trained: int, size: int, shards: int, zero: int) -> Terms:
    """What a backward pass and the update hold, besides the buffer that is always there."""
    if not zero:
        return {"gradients": size * trained}
    return {
        "gradients": {1: size * trained, 2: size * trained // shards, 3: 0}[zero],
        "fp32 gradients": _FP32 * trained // shards,
        "buckets": 2 * size * min(_ZERO_BUCKET, trained),
    }


def _adapted_weights(settings: StageSettings, trained: int, size: int) -> Terms:
    """The copies of methods that differentiate through weights: in fp32, and cast for each pass."""
    cast = size if size != _FP32 else 0
    if isinstance(settings, RidgeSettings):
        return {"gradients": _FP32 * trained, "adapted weights": cast * trained}
    if not isinstance(settings, MamlSettings):
        return {}
    if settings.order == "second":  # every inner step stays in the graph
        each = settings.inner_steps * (_FP32 + cast) + cast
    else:  # ProtoMAML keeps the graph of its prototypes too
        each = (2 if isinstance(settings, ProtoMamlSettings) else 1) * (_FP32 + cast) + _FP32
    return {"gradients": 2 * _FP32 * trained, "adapted weights": each * trained}


def _activations(
    encoder: Encoder, workload: Workload, size: int, shards: int, memory: Memory, device: Device
) -> int:
    settings = workload.settings
    frozen = encoder.layers if settings.freezes_encoder else settings.frozen_layers or 0
    layers, tokens = max(0, encoder.layers - frozen), math.ceil(workload.pass_tokens / shards)
    tokens = math.ceil(tokens / _micro_batches(settings, memory))
    one_layer = tokens * size * activation_values(encoder.width, 1)
    all_kept = one_layer * max(1, layers)
    if isinstance(settings, MamlSettings | RidgeSettings):  # they cannot recompute
        return all_kept
    recomputed = min(all_kept, one_layer + tokens * size * encoder.width * encoder.layers)
    if memory.recompute != "auto":
        return recomputed if memory.recompute else all_kept
    # A smaller batch of the same stage may be just short of the size at which recomputing starts.
    return min(all_kept, max(recomputed, int(activation_budget(device.bytes))))


def _scoring(
    encoder: Encoder, whole: int, table: int, size: int, parts: int, device: Device
) -> Terms:
    """A copy to score with, whose weights are in this many `parts`."""
    tokens = _SCORED_TOKENS["cuda" if device.is_gpu else "cpu"]
    terms = {
        "scoring copy": size * whole // parts,
        "fp32 recheck": _FP32 * whole // parts if size != _FP32 else 0,
        "scoring activations": tokens * _SCORED_PER_HIDDEN_UNIT * encoder.width * size,
    }
    if parts > 1:
        terms["gathered weights"] = _FP32 * max(table, 4 * encoder.width**2)
    return terms
