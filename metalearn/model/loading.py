"""Loading a model's folder as transformers' sequence classifier, with the heads that we ask for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
lazy import transformers

from metalearn.errors import UserError, describe
from metalearn.model.adapter_folder import is_adapter
from metalearn.model.description import HEAD_MODULES, Head
from metalearn.model.heads import LABEL_HEADS, in_encoder, output_layer_name
from metalearn.model.hub import HEADS_FILE
from metalearn.model.peft_format import read_adapter, read_heads
from metalearn.model.pretrained import (
    answers_questions,
    base_folder,
    read_config,
    read_description,
    weight_files,
)
from metalearn.model.reasoning import ReasoningHead
from metalearn.model.tokenizer import is_decoder, load_tokenizer
from metalearn.model.tuner import Tuner
from metalearn.paths import exists

# A classifier that no task uses still needs labels. Checkpoints hold its layer at this size.
_UNUSED_LABELS = ("LABEL_0", "LABEL_1", "LABEL_2")


def load_model(
    folder: Path, heads: Sequence[Head], dropout: float = 0.0, seed: int = 0, merge: bool = True
) -> Any:
    """Load a model with `heads`. Each has the folder's weights if it has any, or else new ones.

    A LoRA adapter is merged into its base. Without `merge`, the encoder is the base's.
    """
    label_heads = [head for head in heads if head.labels]
    labels = label_heads[0].labels if label_heads else _UNUSED_LABELS
    hf_model, made_up = _load_classifier(folder, labels, dropout, seed)
    if merge and (adapter := read_adapter(folder, hf_model)):
        for name in adapter.factors:
            adapter.merge_into(name, hf_model.get_submodule(name))
    own_name = output_layer_name(hf_model)
    own_layer = hf_model.get_submodule(own_name)
    saved = _saved_head_tensors(hf_model, folder)
    hidden_layers = {name: value for name, value in saved.items() if not name.startswith(own_name)}
    hf_model.load_state_dict(hidden_layers, strict=False)

    for head_type, name in HEAD_MODULES.items():
        if any(head.type == head_type for head in heads):
            module = _new_module(head_type, hf_model.config)
            module.load_state_dict(_under(name, saved), strict=False)
            hf_model.add_module(name, module)

    saved_heads = [head for head in read_description(folder).heads if head.labels]
    later_layers = nn.ModuleDict()
    for head in label_heads:
        layer = own_layer
        if head is not label_heads[0]:
            layer = later_layers[head.name] = nn.Linear(own_layer.in_features, len(head.labels))
        if same := next((other for other in saved_heads if other.name == head.name), None):
            name = own_name if same is saved_heads[0] else f"{LABEL_HEADS}.{head.name}"
            layer.load_state_dict(_in_order(_under(name, saved), same, head), strict=False)
        elif layer is not own_layer or saved_heads or f"{own_name}.weight" not in made_up:
            _initialise(layer, hf_model.config)  # a layer for other or unknown labels is no start
    if later_layers:
        hf_model.add_module(LABEL_HEADS, later_layers)
    return hf_model


def quieten_transformers() -> None:
    transformers.logging.set_verbosity_error()  # a new head is expected, and needs no warning
    transformers.logging.disable_progress_bar()


def _load_classifier(
    folder: Path, labels: Sequence[str], dropout: float, seed: int
) -> tuple[Any, list[str]]:
    """Also returns the names of the parameters that the folder had no weights for."""
    quieten_transformers()
    base = base_folder(folder)
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = "single_label_classification"
        config.update(
            {key: dropout for key, value in config.to_dict().items() if _is_dropout(key, value)}
        )
        if is_decoder(read_config(folder)):
            config.pad_token_id = load_tokenizer(folder).pad_token_id
        torch.manual_seed(seed)
        classifier = transformers.AutoModelForSequenceClassification
        hf_model, made_up = _from_folder(classifier, base, config)
        unfit = [name for name in made_up if in_encoder(hf_model, name)]
        if unfit and answers_questions(read_config(base)):
            # Some decoders' QA models save the backbone under another name than the classifier's.
            qa_model, missing = _from_folder(
                transformers.AutoModelForQuestionAnswering, base, config
            )
            if qa_model.base_model is not qa_model:
                setattr(hf_model, hf_model.base_model_prefix, qa_model.base_model)
                unfit = [name for name in missing if in_encoder(qa_model, name)]
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"cannot load {folder} as a classifier ({describe(error)})") from None
    if unfit:
        raise UserError(
            f"{folder}: its weights do not fit its config.json, starting with {min(unfit)}"
        )
    return hf_model, made_up


def _from_folder(auto_class: Any, folder: Path, config: Any) -> tuple[Any, list[str]]:
    hf_model, report = auto_class.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,  # or, on a GPU, it downloads code from the hub and runs it
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    return hf_model, [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]


def _is_dropout(key: str, value: Any) -> bool:
    return ("dropout" in key or key.endswith("_pdrop")) and type(value) in (int, float)


def _saved_head_tensors(hf_model: Any, folder: Path) -> dict[str, Tensor]:
    """Read the saved head tensors, which transformers may not have loaded."""
    own_name, span = output_layer_name(hf_model), HEAD_MODULES["span"]
    modules = {name: name for name in (own_name, *HEAD_MODULES.values())}
    if answers_questions(read_config(folder)):
        modules["classifier"] = span  # ModernBERT's name for that layer

    def our_name(name: str) -> str | None:
        found = next((one for one in modules if name.startswith(f"{one}.")), None)
        return found and modules[found] + name.removeprefix(found)

    saved = load_file(folder / HEADS_FILE) if exists(folder / HEADS_FILE) else {}
    if is_adapter(folder):  # transformers has loaded only the base's heads
        heads = read_heads(folder, hf_model)
        return saved | {our_name(name) or name: tensor for name, tensor in heads.items()}
    for path in weight_files(folder):
        if path.name != HEADS_FILE:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    if ours := our_name(name):
                        saved[ours] = file.get_tensor(name)
    return saved


def _under(module: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{module}."
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def _in_order(layer: dict[str, Tensor], saved: Head, wanted: Head) -> dict[str, Tensor]:
    """An output layer's rows, moved from the saved order of labels to the wanted one."""
    saved_labels = [label.casefold() for label in saved.labels]
    order = [saved_labels.index(label.casefold()) for label in wanted.labels]
    return {name: tensor[order] for name, tensor in layer.items()}


def _new_module(head_type: str, config: Any) -> nn.Module:
    if head_type == "ridge":
        return Tuner()
    size = config.hidden_size
    module = nn.Linear(size, 2) if head_type == "span" else ReasoningHead(size)
    _initialise(module, config)
    return module


def _initialise(head: nn.Module, config: Any) -> None:
    for parameter in head.parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, std=getattr(config, "initializer_range", 0.02))
        else:
            nn.init.zeros_(parameter)
