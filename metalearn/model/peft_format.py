"""Reading and writing an adapter, with the heads that were trained with it, in peft's format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from metalearn.errors import UserError, describe
from metalearn.files import write_json
from metalearn.model.adapter_folder import PEFT_CONFIG, PEFT_WEIGHTS, Base, is_adapter, read_scale
from metalearn.model.lora import FACTORS, Adapter, adaptable_layers, matrix_shape

_PREFIX = "base_model.model."
_TASK_TYPES = {"classifier": "SEQ_CLS", "span": "QUESTION_ANS"}


def read_adapter(folder: Path, hf_model: Any) -> Adapter | None:
    """The factors of each of `hf_model`'s matrices, or None if the folder holds a whole model."""
    if not is_adapter(folder):
        return None
    tensors, factors = _read(folder, hf_model), {}
    for name, layer in adaptable_layers(hf_model).items():
        a, b = (tensors.get(f"{name}.{factor}.weight") for factor in FACTORS)
        outputs, inputs = matrix_shape(layer)
        if a is None or b is None or (a.shape[1:], b.shape) != ((inputs,), (outputs, len(a))):
            raise UserError(f"{folder / PEFT_WEIGHTS} does not fit its base, starting with {name}")
        factors[name] = a, b
    return Adapter(factors, read_scale(folder))


def read_heads(folder: Path, hf_model: Any) -> dict[str, Tensor]:
    """The tensors of the adapter's file that were trained in full."""
    return {name: one for name, one in _read(folder, hf_model).items() if ".lora_" not in name}


def write_adapter(
    adapter: Adapter,
    heads: Mapping[str, Tensor],
    head_type: str,
    base: Base,
    transposed: bool,
    folder: Path,
) -> None:
    """Write peft's two files. Names are those of transformers' model for a head of this type."""
    tensors = dict(heads) | {
        f"{name}.{factor}.weight": tensor
        for name, pair in adapter.factors.items()
        for factor, tensor in zip(FACTORS, pair, strict=True)
    }
    stored = {_PREFIX + name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(stored, folder / PEFT_WEIGHTS, {"format": "pt"})
    repository, _, commit = (base.hub or "").partition("@")
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(head_type, "FEATURE_EXTRACTION"),
        "base_model_name_or_path": repository or str(base.find(folder)),
        "revision": commit or None,
        "r": adapter.rank,
        "lora_alpha": adapter.scale * adapter.rank,
        "fan_in_fan_out": transposed,
        "target_modules": list(adapter.factors),
        "modules_to_save": sorted(set(map(_head_module, heads))) or None,
        "inference_mode": True,
    }
    write_json(folder / PEFT_CONFIG, config)


def _head_module(parameter: str) -> str:
    """BERT's pooler is the only part of a head that lies within another module."""
    before, pooler, _ = parameter.partition(".pooler")
    return before + pooler if pooler else parameter.partition(".")[0]


def _read(folder: Path, hf_model: Any) -> dict[str, Tensor]:
    """The file's tensors, under the names that they have in `hf_model`."""
    try:
        tensors = load_file(folder / PEFT_WEIGHTS)
    except (FileNotFoundError, SafetensorError) as error:
        raise UserError(f"cannot read {folder / PEFT_WEIGHTS} ({describe(error)})") from None
    known = {name.rpartition(".")[0] for name, _ in hf_model.named_parameters()}
    prefix = hf_model.base_model_prefix

    def our_name(key: str) -> str:
        # A bare encoder has no prefix, and some decoders' QA models have another.
        name = key.removeprefix(_PREFIX)
        for choice in (name, f"{prefix}.{name}", f"{prefix}.{name.partition('.')[2]}"):
            if choice.rpartition(".lora_" if ".lora_" in choice else ".")[0] in known:
                return choice
        return name

    return {our_name(key): tensor.float() for key, tensor in tensors.items()}
