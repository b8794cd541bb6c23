"""What to try when a job has run out of memory: first what leaves the experiment as it is."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

lazy import torch

from metalearn.config.settings import Lengths, Runtime
from metalearn.engine.memory import device_bytes
from metalearn.errors import UserError
from metalearn.evaluation.request import TaskRequest
from metalearn.formats import size_text
from metalearn.methods import method_class
from metalearn.methods.maml import MamlSettings
from metalearn.methods.reptile import ReptileSettings
from metalearn.methods.ridge import RidgeSettings
from metalearn.runs.memory import Device, MemoryEstimate, evaluation_memory, stage_memory
from metalearn.runs.shapes import Encoder
from metalearn.tasks.base import TaskKind
from metalearn.training.stage import Stage

Change = dict[str, Any]
"""New values for settings, by names like `memory.recompute`."""

_DOUBLINGS = (2, 4, 8, 16, 32, 64)
# The present settings have just failed, whatever their estimate is. A change must save this much.
_LEAST_SAVING = 0.1
_HELD_BY_CUDA = 2e9  # more than its context and libraries take


@dataclass(frozen=True)
class Room:
    """The memory that a rank has."""

    device: Device
    held_by_others: float = 0

    @classmethod
    def of(cls, device: torch.device) -> Self:
        held = 0
        if device.type == "cuda":
            with suppress(RuntimeError):  # a full GPU may not even answer this
                free, total = torch.cuda.mem_get_info(device)
                held = total - free - torch.cuda.memory_reserved(device)
        room = Device(device_bytes(device), is_gpu=device.type != "cpu")
        return cls(room, held if held > _HELD_BY_CUDA else 0)


def training_remedies(stage: Stage, runtime: Runtime, room: Room, on_gpu: bool) -> list[str]:
    settings = stage.recipe.method_settings()

    def estimate(changed: Runtime) -> MemoryEstimate:
        method_class(settings.method).check_layout(settings, changed)
        return stage_memory(stage, changed, room.device)

    search = _Search(estimate, runtime, room, on_gpu)
    recompute = {} if runtime.memory.recompute is True else {"memory.recompute": True}
    passes = [runtime.memory.micro_batches * factor for factor in _DOUBLINGS]
    in_passes = [{"memory.micro_batches": count} for count in passes]
    layouts = list(
        _layouts(runtime, method_class(settings.method).runs_tasks_in_parallel(settings))
    )
    leanest = recompute | in_passes[2]
    fitting = [
        search.first([recompute]),
        search.first([*in_passes, *(recompute | one for one in in_passes)]),
        search.first(one | extra for one in layouts for extra in ({}, leanest)),
    ]
    smaller = [
        *_smaller_batches(stage, runtime),
        *_cheaper_passes(stage.recipe.precision, stage.recipe, stage.kinds.values(), room),
    ]
    return _in_order(room, on_gpu, fitting, smaller)


def evaluation_remedies(
    model: Path, requests: Sequence[TaskRequest], runtime: Runtime, room: Room, on_gpu: bool
) -> list[str]:
    encoder, first = Encoder.read(model), requests[0]

    def estimate(changed: Runtime) -> MemoryEstimate:
        return evaluation_memory(encoder, first.precision, changed.parallel, room.device)

    fitting: list[str | None] = []
    smaller = list(
        _cheaper_passes(first.precision, first.lengths, [one.data.kind for one in requests], room)
    )
    ways = {one.adapt for request in requests for one in request.evaluations.values()}
    if "finetune" in ways:  # each rank trains a whole copy, so more ranks do not help
        more = {"memory.recompute": True, "memory.micro_batches": 4 * runtime.memory.micro_batches}
        fitting.append(_text(more))
        smaller.insert(0, "evaluate.adapt=ridge for tasks that have labels")
    else:
        fitting.append(_Search(estimate, runtime, room, on_gpu).first(_layouts(runtime, False)))
    return _in_order(room, on_gpu, fitting, smaller)


@dataclass(frozen=True)
class _Search:
    """Tries changes against an estimate, which raises a UserError for one that is not allowed."""

    estimate: Callable[[Runtime], MemoryEstimate]
    runtime: Runtime
    room: Room
    on_gpu: bool

    def first(self, changes: Iterable[Change]) -> str | None:
        """The first change that would fit, with its estimate."""
        now, _ = self._bytes(self.runtime)
        for change in changes:
            if "parallel.ranks" in change and not self.on_gpu:
                continue  # ranks on one machine share its memory
            with suppress(UserError):
                tensors, needed = self._bytes(_changed(self.runtime, change))
                fits = (
                    not self.on_gpu or needed <= self.room.device.bytes - self.room.held_by_others
                )
                if fits and tensors <= (1 - _LEAST_SAVING) * now:
                    return f"{_text(self._trimmed(change))} (about {size_text(needed)} a rank)"
        return None

    def _trimmed(self, change: Change) -> Change:
        """Without the `memory` settings that this method ignores."""
        whole = self._bytes(_changed(self.runtime, change))
        for name in [name for name in change if name.startswith("memory.")]:
            rest = {key: value for key, value in change.items() if key != name}
            if self._bytes(_changed(self.runtime, rest)) == whole:
                change = rest
        return change

    def _bytes(self, runtime: Runtime) -> tuple[int, int]:
        """In the memory that ran out: those of tensors, and those with the libraries' too."""
        estimate, has_gpu = self.estimate(runtime), self.room.device.is_gpu
        if self.on_gpu:
            return estimate.device, estimate.gpu_bytes
        return estimate.host if has_gpu else estimate.on_cpu, estimate.host_bytes(has_gpu)


def _layouts(runtime: Runtime, in_groups: bool) -> Iterator[Change]:
    """From the fewest GPUs to the most, and for each number from the fastest to the smallest."""
    present = runtime.parallel.ranks
    for ranks in sorted({present, *(count for count in _DOUBLINGS if count > present)} - {1}):
        shards = {"parallel.shards": ranks} if in_groups else {}
        for zero in (2, 3):
            yield {"parallel.ranks": ranks, **shards, "parallel.zero": zero}


def _smaller_batches(stage: Stage, runtime: Runtime) -> Iterator[str]:
    """The method's own settings that save memory."""
    settings, section = stage.recipe.method_settings(), stage.recipe.label
    for name in ("batch_size", "shot", "queries"):
        if (size := getattr(settings, name, 1)) > 1:
            yield f"{section}.{name}={size // 2}"
    if isinstance(settings, MamlSettings) and settings.order == "second":
        yield f"{section}.order=first"
    if isinstance(settings, ReptileSettings) and settings.adam_state != "reset":
        groups = runtime.parallel.ranks // runtime.parallel.shards
        slots = -(-settings.queue // groups) if settings.update == "parallel" else 1
        if slots * settings.adam_moments > 2:  # a reset state has both moments
            yield f"{section}.adam_state=reset"
    if isinstance(settings, RidgeSettings) and not settings.freezes_encoder:
        yield f"{section}.encoder=frozen"
    if not (settings.freezes_encoder or settings.lora):
        yield f"{section}.lora=true"
    half = Encoder.read(stage.pretrained).layers // 2
    if not settings.freezes_encoder and (settings.frozen_layers or 0) < half:
        yield f"{section}.frozen_layers={half}"


def _cheaper_passes(
    precision: str, lengths: Lengths, kinds: Iterable[TaskKind], room: Room
) -> Iterator[str]:
    if precision == "fp32":
        yield f"precision={'auto' if room.device.is_gpu else 'bf16'}"
    longest = max(kinds, key=lambda kind: kind.max_length(lengths))
    if longest.max_length(lengths) >= 64:
        yield f"{longest.length_setting}={longest.max_length(lengths) // 2}"


def _in_order(room: Room, on_gpu: bool, fitting: list[str | None], smaller: list[str]) -> list[str]:
    remedies = [one for one in dict.fromkeys(fitting) if one]
    if on_gpu and room.held_by_others:
        held = size_text(int(room.held_by_others))
        remedies.insert(0, f"a GPU of its own, as other programs hold {held} of this one")
    if on_gpu:
        remedies.append(f"a GPU with more than this one's {size_text(int(room.device.bytes))}")
    else:
        remedies.append(
            "fewer jobs at once, or on SLURM a larger memory_per_rank_gb in the profile"
        )
    return [*remedies, f"another experiment: {' or '.join([*smaller, 'a smaller model'])}"]


def _changed(runtime: Runtime, change: Change) -> Runtime:
    for name, value in change.items():
        section, key = name.split(".")
        part = getattr(runtime, section).model_copy(update={key: value})
        runtime = runtime.model_copy(update={section: part})
    return runtime


def _text(change: Change) -> str:
    return " ".join(f"{name}={str(value).lower()}" for name, value in change.items())
