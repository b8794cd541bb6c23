"""Which kernels a stage uses: those asked for, or the fastest that agree with transformers here."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

from metalearn.config.settings import Kernels
from metalearn.errors import UserError, describe
from metalearn.model.kernels import has_flash_attention
from metalearn.model.kernels.comparison import disagreement, trial_architecture
from metalearn.model.kernels.families import BERT_FAMILY, can_pack, has_position_bias

log = logging.getLogger(__name__)

_FASTEST_FIRST: tuple[Kernels, ...] = ("graphs", "varlen", "packed")


def choose_kernels(
    asked: Kernels,
    config: Any,
    device: torch.device,
    dtype: torch.dtype,
    on_any_rank: Callable[[bool], bool],
    can_capture: bool = False,
) -> Kernels:
    """All ranks must call this, and they fall back together. `can_capture` allows CUDA graphs.

    Outside BERT's family, kernels that are asked for by name must pass the check too.
    """
    has_flash = has_flash_attention(device, dtype)
    if asked in ("varlen", "graphs") and not has_flash:
        raise UserError(f"kernels={asked} needs bf16 or fp16, and an NVIDIA GPU from Ampere on")
    if asked == "padded" or not packs_correctly(config):
        return "padded"
    if asked != "auto" and config.model_type in BERT_FAMILY:
        return asked
    fastest = asked if asked != "auto" else "graphs" if can_capture else "varlen"
    if on_any_rank(not has_flash or has_position_bias(config)):
        fastest = "packed"
    for kernels in _FASTEST_FIRST[_FASTEST_FIRST.index(fastest) :]:
        if kernels == "packed" and device.type == "cpu":
            return kernels
        fault = _fault(kernels, trial_architecture(config), device, dtype)
        if not on_any_rank(fault is not None):
            return kernels
        log.warning("kernels=%s is not used: %s", kernels, fault or "it failed on another rank")
    return "padded"


def packs_correctly(config: Any) -> bool:
    """Whether a model with these settings gives transformers' results when packed, on the CPU."""
    if not can_pack(config):
        return False
    # BERT's family has no settings that change its pass, and the trial at launch compares it.
    return config.model_type in BERT_FAMILY or _agrees(trial_architecture(config, narrow=True))


@functools.cache
def _agrees(architecture: str) -> bool:
    if fault := _fault("packed", architecture, torch.device("cpu"), torch.float32):
        log.warning("kernels=packed is not used: %s", fault)
    return fault is None


@functools.cache
def _fault(
    kernels: Kernels, architecture: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    """What is wrong with the kernels here, if anything is."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        try:
            return disagreement(kernels, architecture, device, dtype)
        except Exception as error:  # a kernel can fail in any way on an untried GPU or torch
            return describe(error)
