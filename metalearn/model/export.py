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
from metalearn.model.network import Network, Weights
from metalearn.model.pretrained import tokenizer_files
from metalearn.model.stock import HEAD_MODULES
from metalearn.model.vocabulary import CompactEmbedding
from metalearn.paths import exists


@torch.no_grad()
def export_weights(stock: Any, network: Network, weights: Weights, head: str, folder: Path) -> None:
    """`stock` is a fresh load of the model that `network` started from; it supplies the unused vocabulary.

    A configuration describes one head, so by `head` the folder loads as a classifier, a span model or a bare encoder.
    """
    for name, parameter in stock.named_parameters():
        module = network.stock.get_submodule(name.rpartition(".")[0])
        if isinstance(module, CompactEmbedding):
            module.restore(weights[name], parameter)
        else:
            parameter.data = weights[name]
    if head == "reasoning":  # transformers has no such model, and passes over the head's weights
        stock.base_model.add_module(HEAD_MODULES[head], stock.get_submodule(HEAD_MODULES[head]))
    model = _as_span_model(stock) if head == "span" else stock.base_model if head == "reasoning" else stock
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


def _as_span_model(stock: Any) -> Any:
    stock.config.update({"id2label": {0: "start", 1: "end"}, "label2id": {"start": 0, "end": 1}, "problem_type": None})
    with torch.device("meta"):
        model = AutoModelForQuestionAnswering.from_config(stock.config)
    weights = stock.state_dict()
    model.load_state_dict({name: weights[name] for name in model.state_dict()}, assign=True)
    return model


def export_tokenizer(source: Path, max_length: int, folder: Path) -> None:
    """Copy the tokenizer, set so that `truncation=True` cuts pairs where training and scoring did."""
    for path in tokenizer_files(source):
        shutil.copyfile(path, folder / path.name)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if exists(path) else {}
    write_json(path, settings | {"model_max_length": max_length})
