"""Loading a model as transformers' sequence classifier, with its outputs in our labels' order."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn
lazy import transformers

from metalearn.errors import UserError, describe
from metalearn.model.reasoning import ReasoningHead
from metalearn.paths import matching

# The heads beside the classifier, and their modules. transformers has the first in every question-answering model.
HEAD_MODULES = {"span": "qa_outputs", "reasoning": "reasoning"}


def load_model(
    folder: Path, labels: Sequence[str], dropout: float, seed: int, heads: Collection[str] = ()
) -> Any:
    """It also gets the other `heads` that are named: the folder's own, or else new ones."""
    transformers.logging.set_verbosity_error()  # a new head is expected, and needs no table of warnings
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        saved_labels = [config.id2label[index].lower() for index in range(config.num_labels)]
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = "single_label_classification"
        config.update(
            {key: dropout for key, value in config.to_dict().items() if _is_dropout(key, value)}
        )
        torch.manual_seed(seed)
        hf_model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # or, on a GPU, it downloads code from the hub and runs it
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"cannot load {folder} as a classifier ({describe(error)})") from None
    _refuse_random_encoder(hf_model, report, folder)
    if sorted(saved_labels) == sorted(labels):
        order = [saved_labels.index(label) for label in labels]
        for parameter in hf_model.get_submodule(output_layer_name(hf_model)).parameters():
            parameter.data = parameter.data[order]
    for head, name in HEAD_MODULES.items():
        if head in heads:
            module = (
                nn.Linear(config.hidden_size, 2)
                if head == "span"
                else ReasoningHead(config.hidden_size)
            )
            hf_model.add_module(name, _filled(module, name, folder, config))
    return hf_model


def _filled(head: nn.Module, name: str, folder: Path, config: Any) -> nn.Module:
    for parameter in head.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=getattr(config, "initializer_range", 0.02))
        else:
            nn.init.zeros_(parameter)
    for path in matching(folder, "model*.safetensors"):
        with safe_open(path, "pt") as file:
            saved = [key for key in file.keys() if key.startswith(f"{name}.")]  # noqa: SIM118 (it is no dict)
            head.load_state_dict(
                {key.removeprefix(f"{name}."): file.get_tensor(key) for key in saved}, strict=False
            )
    return head


def output_layer_name(hf_model: Any) -> str:
    linears = [
        (name, module) for name, module in hf_model.named_modules() if isinstance(module, nn.Linear)
    ]
    own = [
        (name, module)
        for name, module in linears
        if name.partition(".")[0] not in HEAD_MODULES.values()
    ]
    return [name for name, module in own if module.out_features == hf_model.config.num_labels][-1]


def _is_dropout(key: str, value: Any) -> bool:
    return "dropout" in key and type(value) in (int, float)


def _refuse_random_encoder(hf_model: Any, report: dict[str, Any], folder: Path) -> None:
    made_up = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    for name in sorted(made_up):
        if name.startswith(f"{hf_model.base_model_prefix}.") and ".pooler" not in name:
            raise UserError(
                f"{folder}: its weights do not fit its config.json, starting with {name}"
            )
