"""Writing trained weights as a folder that transformers loads."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
lazy from transformers import AutoModelForQuestionAnswering

from metalearn.files import naming, write_json
from metalearn.model.loading import HEAD_MODULES
from metalearn.model.network import Network, Weights
from metalearn.model.pretrained import tokenizer_files
from metalearn.model.vocabulary import CompactEmbedding
from metalearn.paths import exists


@torch.no_grad()
def export_weights(
    hf_model: Any, network: Network, weights: Weights, head: str, folder: Path
) -> None:
    """`stock` is a fresh load of the model that `network` started from; it supplies the unused vocabulary.

    A configuration describes one head, so by `head` the folder loads as a classifier, a span model or a bare encoder.
    """
    for name, parameter in hf_model.named_parameters():
        module = network.hf_model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, CompactEmbedding):
            module.restore(weights[name], parameter)
        else:
            parameter.data = weights[name]
    if head == "reasoning":  # transformers has no such model, and passes over the head's weights
        hf_model.base_model.add_module(
            HEAD_MODULES[head], hf_model.get_submodule(HEAD_MODULES[head])
        )
    model = (
        _as_span_model(hf_model)
        if head == "span"
        else hf_model.base_model
        if head == "reasoning"
        else hf_model
    )
    with writing_tensors(folder):
        model.save_pretrained(folder)


@contextmanager
def writing_tensors(path: Path) -> Iterator[None]:
    """safetensors has an error of its own for a full disk."""
    with naming(path):
        try:
            yield
        except SafetensorError as error:
            raise OSError(str(error)) from None


def _as_span_model(hf_model: Any) -> Any:
    hf_model.config.update(
        {
            "id2label": {0: "start", 1: "end"},
            "label2id": {"start": 0, "end": 1},
            "problem_type": None,
        }
    )
    with torch.device("meta"):
        model = AutoModelForQuestionAnswering.from_config(hf_model.config)
    weights = hf_model.state_dict()
    model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
    return model


def export_tokenizer(source: Path, max_length: int, folder: Path) -> None:
    """Copy the tokenizer, set so that `truncation=True` cuts pairs where training and scoring did."""
    for path in tokenizer_files(source):
        shutil.copyfile(path, folder / path.name)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if exists(path) else {}
    write_json(path, settings | {"model_max_length": max_length})
