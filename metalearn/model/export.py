"""Writing trained weights as a folder that transformers loads."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
lazy from transformers import AutoModelForQuestionAnswering

from metalearn.files import naming, write_json
from metalearn.model.description import CONFIG_KEY, HEAD_MODULES, ModelDescription
from metalearn.model.heads import LABEL_HEADS, in_encoder
from metalearn.model.network import Network, Weights
from metalearn.model.pretrained import HEADS_FILE, tokenizer_files
from metalearn.model.vocabulary import CompactEmbedding
from metalearn.paths import exists, is_dir, matching


@torch.no_grad()
def put_weights(hf_model: Any, network: Network, weights: Weights) -> None:
    """Give `hf_model`, a fresh load of the model that `network` began as, the trained `weights`.

    It supplies the rows of the vocabulary that training did not use.
    """
    for name, trained in weights.items():
        module = network.hf_model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, CompactEmbedding):
            module.restore(trained, hf_model.get_parameter(name))
        else:
            hf_model.get_parameter(name).data = trained


def export_weights(hf_model: Any, description: ModelDescription, folder: Path) -> None:
    """Save the model so that transformers loads it with its first head.

    That makes it a classifier, a span model or a bare encoder. The heads that such a model has no
    place for go in a file of their own.
    """
    stored = description.model_dump(mode="json", exclude={"history": {"__all__": {"store"}}})
    hf_model.config.update({CONFIG_KEY: stored})
    parameters = dict(hf_model.named_parameters())
    if hasattr(hf_model, LABEL_HEADS):
        delattr(hf_model, LABEL_HEADS)
    match description.heads[0].type:
        case "span":
            main = _as_span_model(hf_model)
        case "reasoning":  # transformers has no such model, and passes over the head's weights
            main, name = hf_model.base_model, HEAD_MODULES["reasoning"]
            main.add_module(name, hf_model.get_submodule(name))
        case _:
            main = hf_model
    in_main = {parameter.data_ptr() for parameter in main.parameters()}
    others = {
        name: parameter.detach()
        for name, parameter in parameters.items()
        if parameter.data_ptr() not in in_main and not in_encoder(hf_model, name)
    }
    with writing_tensors(folder):
        main.save_pretrained(folder)
        if others and len(description.heads) > 1:
            save_file(others, folder / HEADS_FILE)


@contextmanager
def writing_tensors(path: Path) -> Iterator[None]:
    """Wrap the writing of a safetensors file at `path`, or of several in the folder `path`.

    The library makes files that only their owner can read, and has its own error for a full disk.
    """
    with naming(path):
        try:
            yield
        except SafetensorError as error:
            raise OSError(str(error)) from None
        for file in matching(path, "*.safetensors") if is_dir(path) else [path]:
            _give_usual_mode(file)


def _give_usual_mode(file: Path) -> None:
    """Copy the mode of a new file beside it, which follows the umask or the folder's ACL."""
    new = file.with_suffix(".mode")
    new.touch()
    with suppress(PermissionError):  # some network disks have one mode for every file
        shutil.copymode(new, file)
    new.unlink()


def _as_span_model(hf_model: Any) -> Any:
    ends = {"start": 0, "end": 1}
    hf_model.config.update(
        {"id2label": dict(enumerate(ends)), "label2id": ends, "problem_type": None}
    )
    with torch.device("meta"):
        model = AutoModelForQuestionAnswering.from_config(hf_model.config)
    weights = hf_model.state_dict()
    model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
    return model


def export_tokenizer(source: Path, max_length: int, folder: Path) -> None:
    """Copy the tokenizer, set so that `truncation=True` cuts texts where training did."""
    for path in tokenizer_files(source):
        shutil.copyfile(path, folder / path.name)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if exists(path) else {}
    write_json(path, settings | {"model_max_length": max_length})
