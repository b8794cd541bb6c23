"""Choosing each job's ranks, shards and ZeRO stage, where the settings leave them open."""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

lazy import torch

from metalearn.config.profile import Profile
from metalearn.config.settings import Lora, Parallel, Runtime
from metalearn.errors import UserError
from metalearn.methods.reptile import ReptileSettings
from metalearn.runs.demand import Demand
from metalearn.runs.execute import Work
from metalearn.runs.job_tree import JobTree
from metalearn.runs.memory import Device
from metalearn.runs.plan import Plan

log = logging.getLogger(__name__)

# A shorter stage would spend longer in starting more ranks than they save it.
_SHORT_SECONDS = 120
# A batch is split for speed only if each rank then has this many tokens. With fewer, ZeRO's
# messages and the loss of CUDA graphs cost more than the split saves.
_TOKENS_FOR_A_RANK = 32_768
_CPU_GB = 64  # what a rank with no GPU is taken to see, which decides when it recomputes
_HOST_GB_STEP, _MOST_NODES, _MANY_MICRO_BATCHES = 8, 64, 8


@dataclass(frozen=True)
class Layout:
    """The ranks of one job."""

    parallel: Parallel
    recompute: bool = False
    """Whether it has to recompute activations always, and not only for the largest batches."""
    nodes: int = 1
    gpu_gb: float = 0
    """The estimate of what each GPU must have, or 0 if there are none."""
    host_gb: int = 0
    """The host memory that each rank needs, or 0 if what the profile asks for is enough."""
    description: str = "1 rank"

    def applied_to(self, runtime: Runtime) -> Runtime:
        memory = runtime.memory
        if self.recompute:
            memory = memory.model_copy(update={"recompute": True})
        return runtime.model_copy(update={"parallel": self.parallel, "memory": memory})

    def as_json(self) -> dict[str, Any]:
        ranks = {name: getattr(self.parallel, name) for name in ("ranks", "shards", "zero")}
        others = ("recompute", "nodes", "gpu_gb", "host_gb")
        return ranks | {name: getattr(self, name) for name in others}


@dataclass(frozen=True)
class Hardware:
    """What a job can be given."""

    device: Device
    per_node: int
    nodes: int = 1
    profile: Profile | None = None

    @classmethod
    def of(cls, profile: Profile | None) -> Hardware:
        """The profile's cluster, or else this machine."""
        if profile:
            on_gpu = profile.gpus != "none"
            size = profile.gpu_memory_gb if on_gpu else _CPU_GB
            device = Device(size * 1e9, on_gpu)
            return cls(device, profile.ranks_per_node, profile.max_nodes, profile)
        if not torch.cuda.is_available():
            return cls(Device(_CPU_GB * 1e9, is_gpu=False), per_node=1)
        gpus = range(torch.cuda.device_count())
        size = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
        return cls(Device(size), len(gpus))

    def rank_counts(self) -> list[int]:
        whole_nodes = range(2 * self.per_node, self.nodes * self.per_node + 1, self.per_node)
        return [*range(1, self.per_node + 1), *whole_nodes]


def choose_layouts(
    plan: Plan, tree: JobTree, jobs: Collection[str], profile: Profile | None
) -> dict[str, Layout]:
    """Return a layout for each of `jobs`, on the profile's cluster or else on this machine."""
    hardware = Hardware.of(profile)
    demands = [Demand.of_job(job, plan, tree.batches.get(job)) for job in jobs]
    layouts = {one.name: choose_layout([one], one.model.runtime, hardware) for one in demands}
    _warn_of_overfull(layouts, hardware)
    return layouts


def layout_for_all(plan: Plan, work: Sequence[Work], runtime: Runtime) -> Layout:
    """Return one layout on this machine for all of `work`, which the same ranks do in turn."""
    demands = [
        Demand.of(one.model, plan.models[one.model], None if one.stage else one.evaluations)
        for one in work
        if one.stage or one.evaluations
    ]
    if not demands:
        return Layout(runtime.parallel)
    hardware = Hardware.of(None)
    layout = choose_layout(demands, runtime, hardware)
    _warn_of_overfull({demands[0].name: layout}, hardware)
    if layout.parallel.ranks != runtime.parallel.ranks:
        log.info("Running on %s", layout.description)
    return layout


def choose_layout(demands: Sequence[Demand], runtime: Runtime, hardware: Hardware) -> Layout:
    """Return the first choice that fits. Stated ranks run even if none does."""
    if layout := _first_that_fits(demands, runtime, hardware):
        return layout
    if runtime.parallel.states("ranks"):
        return next(_choices(demands, runtime, hardware))
    # A dry run must not refuse what would fit once the data has been read.
    if layout := _first_that_fits([one.with_usual_data() for one in demands], runtime, hardware):
        return layout
    raise UserError(_refusal(demands, runtime, hardware))


def _first_that_fits(
    demands: Sequence[Demand], runtime: Runtime, hardware: Hardware
) -> Layout | None:
    choices = _choices(demands, runtime, hardware)
    return next((one for one in choices if one.gpu_gb * 1e9 <= hardware.device.bytes), None)


def _choices(demands: Sequence[Demand], runtime: Runtime, hardware: Hardware) -> Iterator[Layout]:
    """The layouts that agree with what is stated and that the methods can run on, best first."""
    stated, device = runtime.parallel, hardware.device
    zeros = [stated.zero] if stated.states("zero") else [2, 3]
    recomputes = [False, True] if runtime.memory.recompute == "auto" else [False]
    for ranks, shards in _arrangements(demands, stated, hardware):
        for zero in zeros:
            for recompute in recomputes:
                changes = {"ranks": ranks, "shards": shards, "zero": zero}
                layout = Layout(stated.model_copy(update=changes), recompute)
                applied = layout.applied_to(runtime)
                if not all(demand.can_run_on(applied) for demand in demands):
                    continue
                estimates = [demand.memory(applied, device) for demand in demands]
                gpu = max(one.gpu_bytes for one in estimates) if device.is_gpu else 0
                host = max(one.host_bytes(device.is_gpu) for one in estimates)
                layout = replace(
                    layout,
                    nodes=math.ceil(ranks / hardware.per_node) if hardware.profile else 1,
                    gpu_gb=math.ceil(gpu / 1e8) / 10,
                    host_gb=_host_gb_to_ask(host, hardware.profile),
                )
                yield replace(layout, description=_describe(layout, demands))


def _arrangements(
    demands: Sequence[Demand], stated: Parallel, hardware: Hardware
) -> list[tuple[int, int]]:
    """Pairs of ranks and shards. Few nodes come first, then little sharding, then speed."""
    trainings = [demand.training for demand in demands if demand.training]
    in_groups, per_node = any(one.in_groups for one in trainings), hardware.per_node
    tasks, sharers = 1, 1
    if hardware.profile and trainings and not _is_short(demands[0], hardware):
        tasks = trainings[0].tasks
        if not in_groups:
            tokens = trainings[0].step_tokens // trainings[0].passes
            sharers = max(1, min(per_node, tokens // _TOKENS_FOR_A_RANK))

    def shard_counts(ranks: int) -> list[int]:
        on_node = per_node
        if stated.states("ranks"):
            on_node = ranks // math.ceil(ranks / per_node) if hardware.profile else ranks
        # The ranks that share a step are an even part of a node, or whole nodes.
        even = [
            count
            for count in range(1, ranks + 1)
            if ranks % count == 0 and (on_node % count == 0 or count % on_node == 0)
        ]
        if not in_groups:
            return [stated.shards if ranks % stated.shards == 0 else 1] if ranks in even else []
        if stated.states("shards"):
            return [stated.shards] if ranks % stated.shards == 0 else []
        return even

    def order(pair: tuple[int, int]) -> tuple[int, ...]:
        ranks, shards = pair
        groups = ranks // shards if in_groups else 1
        nodes, turns = math.ceil(ranks / per_node), math.ceil(tasks / groups)
        return nodes, abs(ranks // groups - sharers), turns, ranks

    counts = [stated.ranks] if stated.states("ranks") else hardware.rank_counts()
    pairs = [(ranks, shards) for ranks in counts for shards in shard_counts(ranks)]
    return sorted(pairs, key=order) or [(stated.shards, stated.shards)]


def _is_short(demand: Demand, hardware: Hardware) -> bool:
    work, model = demand.training, demand.model
    assert work
    if model.stage is None and work.settings.steps is None:
        return False  # its length depends on data that has not been read
    step = demand.rough_seconds(work.passes, work.step_tokens, hardware.device.is_gpu)
    return work.steps * step < _SHORT_SECONDS


def _host_gb_to_ask(needed: int, profile: Profile | None) -> int:
    asked = profile and profile.memory_per_rank_gb
    if not asked or needed <= asked * 1e9:
        return 0
    return _HOST_GB_STEP * math.ceil(needed / 1e9 / _HOST_GB_STEP)


def _describe(layout: Layout, demands: Sequence[Demand]) -> str:
    ranks, shards, zero = layout.parallel.ranks, layout.parallel.shards, layout.parallel.zero
    trainings = [demand.training for demand in demands if demand.training]
    parts = ["1 rank" if ranks == 1 else f"{ranks} ranks"]
    if layout.nodes > 1:
        parts[0] += f" on {layout.nodes} nodes"
    if ranks > 1 and any(one.in_groups for one in trainings):
        parts.append(f"{ranks // shards} x {shards} shards" if shards > 1 else "tasks side by side")
    sharded = shards > 1 or not all(one.in_groups for one in trainings)
    if ranks > 1 and ((trainings and sharded) or zero == 3):
        parts.append(f"ZeRO {zero}")
    if layout.recompute:
        parts.append("recomputing")
    return ", ".join(parts)


def _warn_of_overfull(layouts: dict[str, Layout], hardware: Hardware) -> None:
    over = [name for name, one in layouts.items() if one.gpu_gb * 1e9 > hardware.device.bytes]
    if over:
        log.warning(
            "%d job(s) run as `parallel` states, but may not fit: %s needs about %.0f GB on each "
            "GPU, and %s. With parallel.ranks=auto, a layout is chosen",
            *(len(over), over[0], layouts[over[0]].gpu_gb, _what_gpus_have(hardware)),
        )


def _what_gpus_have(hardware: Hardware) -> str:
    size = f"{hardware.device.bytes / 1e9:.3g}"
    if hardware.profile:
        return f"the profile's gpu_memory_gb is {size}"
    return f"this machine has {hardware.per_node} of {size} GB"


def _refusal(demands: Sequence[Demand], runtime: Runtime, hardware: Hardware) -> str:
    unfit = (one for one in demands if not _first_that_fits([one], runtime, hardware))
    demand = next(unfit, demands[0])
    choices = list(_choices(demands, runtime, hardware))
    if not choices:
        return f"{demand.name} cannot run on any layout that `parallel` and `kernels` allow"
    least = min(choices, key=lambda layout: layout.gpu_gb)
    remedies = [f"GPUs of {math.ceil(least.gpu_gb)} GB"]
    larger = replace(hardware, nodes=_MOST_NODES)
    if more := _first_that_fits(demands, runtime, larger):
        ranks = more.parallel.ranks
        remedies.append(f"max_nodes: {more.nodes}" if hardware.profile else f"{ranks} GPUs")
    remedies += _settings_that_fit(demand, runtime, hardware)
    whole = " An evaluation that fine-tunes cannot be sharded." if demand.tuning else ""
    return (
        f"{demand.name} fits no layout: at best ({least.description}) it needs about "
        f"{least.gpu_gb:.0f} GB on each GPU, and {_what_gpus_have(hardware)}.{whole} It would fit "
        f"with {', or '.join(remedies)}. To try it as it is, set parallel.ranks"
    )


def _settings_that_fit(demand: Demand, runtime: Runtime, hardware: Hardware) -> Iterator[str]:
    def fits_with(**changes: Any) -> bool:
        return bool(_first_that_fits([demand.with_settings(changes)], runtime, hardware))

    section = demand.model.recipe.label if demand.training and demand.model.recipe else None
    section = section or "evaluate.finetune"
    memory = runtime.memory.model_copy(update={"micro_batches": _MANY_MICRO_BATCHES})
    if _first_that_fits([demand], runtime.model_copy(update={"memory": memory}), hardware):
        yield f"memory.micro_batches={_MANY_MICRO_BATCHES}"
    is_reptile = demand.training and isinstance(demand.training.settings, ReptileSettings)
    if is_reptile and fits_with(adam_state="reset"):
        yield f"{section}.adam_state=reset"
    trained = [demand.training] if demand.training else demand.tuning
    if not any(one.settings.lora for one in trained) and trained and fits_with(lora=Lora()):
        yield f"{section}.lora=true"
    for layers in range(demand.model.encoder.layers):
        if fits_with(frozen_layers=layers):
            yield f"{section}.frozen_layers={layers}"
            return
