"""Writing trained weights as a folder that transformers loads or, under LoRA, that peft loads."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
lazy from transformers import MODEL_FOR_QUESTION_ANSWERING_MAPPING, AutoModelForQuestionAnswering
lazy from transformers.modeling_utils import remove_tied_weights_from_state_dict

from metalearn.config.settings import Lora
from metalearn.errors import UserError
from metalearn.files import naming
from metalearn.model.adapter_folder import BASE_FILE, Base
from metalearn.model.description import CONFIG_KEY, HEAD_MODULES, ModelDescription
from metalearn.model.heads import LABEL_HEADS, in_encoder
from metalearn.model.hub import HEADS_FILE
from metalearn.model.lora import FACTORS, Adapter, adaptable_layers, is_transposed, trained_adapter
from metalearn.model.network import Network
from metalearn.model.peft_format import read_adapter, write_adapter
from metalearn.model.pretrained import base_folder, weights_digest
from metalearn.model.starting import StartingWeights
from metalearn.model.tensor_files import TensorWriter, writing_tensors
from metalearn.model.vocabulary import CompactEmbedding

_MAIN_FILE = "model.safetensors"


@torch.no_grad()
def export_weights(
    hf_model: Any,
    source: Path,
    network: Network,
    trained: Iterable[tuple[str, Tensor]],
    description: ModelDescription,
    folder: Path,
) -> None:
    """Save the `trained` weights of `network`, holding only one of them at a time.

    `hf_model` is a fresh load, from `source`, of the model that the network began as. It gives the
    files their layout, and supplies what training did not touch, like unused words' embeddings.
    """
    start = StartingWeights(hf_model, source)
    # transformers' models for other heads give other names to the same tensors.
    addresses = {name: parameter.data_ptr() for name, parameter in hf_model.named_parameters()}
    config, files = _contents(hf_model, description)
    with naming(folder), ExitStack() as stack:
        config.save_pretrained(folder)
        places: dict[int, list[tuple[TensorWriter, str, Tensor]]] = {}
        for file, tensors in files.items():
            writer = TensorWriter(stack.enter_context((folder / file).open("wb")), tensors)
            for key, tensor in tensors.items():
                places.setdefault(tensor.data_ptr(), []).append((writer, key, tensor))

        def write(name: str, blocks: Iterable[Tensor]) -> None:
            copies = places.pop(addresses[name], [])
            for block in blocks:
                for writer, key, _ in copies:
                    writer.append(key, block)

        for name, weight in trained:
            module = network.hf_model.get_submodule(name.rpartition(".")[0])
            if isinstance(module, CompactEmbedding):
                write(name, (module.restored(weight, *block) for block in start.blocks(name)))
            else:
                write(name, [weight])
        for name in [name for name, address in addresses.items() if address in places]:
            write(name, (block for _, block in start.blocks(name)))
        for writer, key, buffer in [*left for left in places.values()]:
            writer.append(key, buffer)


@torch.no_grad()
def export_adapter(
    hf_model: Any,
    source: Path,
    lora: Lora,
    trained: Iterable[tuple[str, Tensor]],
    description: ModelDescription,
    folder: Path,
    cache: Path | None = None,
) -> None:
    """Save the factors and heads that are among the `trained` weights, and name their base.

    `hf_model` is a fresh load of `source`, with no adapter merged in.
    """
    factors = {}
    for name, weight in trained:
        if name.endswith(FACTORS):
            factors[name] = weight
        elif not in_encoder(hf_model, name):
            hf_model.get_parameter(name).data = weight.clone()
    adapter = trained_adapter(hf_model, lora, factors, read_adapter(source, hf_model))
    layers = adaptable_layers(hf_model)
    in_heads = {
        parameter.data_ptr()
        for name, parameter in hf_model.named_parameters()
        if not in_encoder(hf_model, name)
    }
    config, files = _contents(hf_model, description)
    # peft goes by the names in transformers' model for the first head.
    main = files.pop(_MAIN_FILE)
    keys = {tensor.data_ptr(): key.removesuffix(".weight") for key, tensor in main.items()}
    renamed = {keys[layers[name].weight.data_ptr()]: two for name, two in adapter.factors.items()}
    heads = {key: tensor for key, tensor in main.items() if tensor.data_ptr() in in_heads}
    base = Base.at(base_folder(source), weights_digest(source, cache), folder)
    with writing_tensors(folder):
        config.save_pretrained(folder)
        base.write(folder / BASE_FILE)
        transposed = any(map(is_transposed, layers.values()))
        head_type = description.heads[0].type
        write_adapter(Adapter(renamed, adapter.scale), heads, head_type, base, transposed, folder)
        for file, tensors in files.items():
            save_file(tensors, folder / file, {"format": "pt"})


def _contents(
    hf_model: Any, description: ModelDescription
) -> tuple[Any, dict[str, dict[str, Tensor]]]:
    """The config and each file's tensors, for transformers to load the model with its first head.

    That makes it a classifier, a span model or a bare encoder. The heads that such a model has no
    place for go in a file of their own.
    """
    local = {"__all__": {"store", "most_rows"}}
    stored = description.model_dump(
        mode="json", exclude={"history": local, "teachers_history": local}
    )
    hf_model.config.update({CONFIG_KEY: stored})
    parameters = dict(hf_model.named_parameters())
    if hasattr(hf_model, LABEL_HEADS):
        delattr(hf_model, LABEL_HEADS)
    match description.heads[0].type:
        case "span":
            main = _as_span_model(hf_model)
        case "reasoning" | "ridge" as head:  # transformers has none such, and passes over them
            main, name = hf_model.base_model, HEAD_MODULES[head]
            main.add_module(name, hf_model.get_submodule(name))
        case _:
            main = hf_model
    in_main = {parameter.data_ptr() for parameter in main.parameters()}
    others = {
        name: parameter.detach()
        for name, parameter in parameters.items()
        if parameter.data_ptr() not in in_main and not in_encoder(hf_model, name)
    }
    main.config.update({"architectures": [type(main).__name__], "dtype": torch.float32})
    files = {_MAIN_FILE: remove_tied_weights_from_state_dict(main.state_dict(), main)}
    if others and len(description.heads) > 1:
        files[HEADS_FILE] = others
    return main.config, files


def save_on_any_rank(hf_model: Any, folder: Path) -> None:
    """In place of `save_pretrained`, which writes nothing on ranks other than 0.

    Where accelerate is installed, as it is with peft, that would also import DeepSpeed.
    """
    hf_model.config.update({"architectures": [type(hf_model).__name__]})
    hf_model.config.save_pretrained(folder)
    tensors = remove_tied_weights_from_state_dict(hf_model.state_dict(), hf_model)
    save_file({key: one.contiguous() for key, one in tensors.items()}, folder / _MAIN_FILE)


def _as_span_model(hf_model: Any) -> Any:
    ends = {"start": 0, "end": 1}
    hf_model.config.update(
        {"id2label": dict(enumerate(ends)), "label2id": ends, "problem_type": None}
    )
    if type(hf_model.config) not in MODEL_FOR_QUESTION_ANSWERING_MAPPING:
        raise UserError(f"transformers has no QA model of type {hf_model.config.model_type}")
    with torch.device("meta"):
        model = AutoModelForQuestionAnswering.from_config(hf_model.config)
    base, span = model.base_model_prefix, HEAD_MODULES["span"]
    ours = dict(hf_model.named_children()) | {base: hf_model.base_model}
    if not hasattr(model, span):  # ModernBERT's name for that layer
        ours["classifier"] = ours[span]
    theirs = {name: module for name, module in model.named_children() if module.state_dict()}
    if base not in theirs or theirs.keys() - ours.keys():
        raise UserError(f"transformers' {type(model).__name__} has layers that ours has not")
    for name, module in theirs.items():
        weights = ours[name].state_dict()
        module.load_state_dict({key: weights[key] for key in module.state_dict()}, assign=True)
    return model
