"""Writing trained weights as a folder that transformers loads."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch

from metalearn.files import write_json
from metalearn.model.network import Network, Weights
from metalearn.model.pretrained import tokenizer_files
from metalearn.model.vocabulary import CompactEmbedding


@torch.no_grad()
def export_weights(stock: Any, network: Network, weights: Weights, folder: Path) -> None:
    """`stock` is a fresh load of the model that `network` started from; it supplies the unused vocabulary."""
    for name, parameter in stock.named_parameters():
        module = network.stock.get_submodule(name.rpartition(".")[0])
        if isinstance(module, CompactEmbedding):
            module.restore(weights[name], parameter)
        else:
            parameter.data = weights[name]
    stock.save_pretrained(folder)


def export_tokenizer(source: Path, max_length: int, folder: Path) -> None:
    """Copy the tokenizer, set so that `truncation=True` cuts pairs where training and scoring did."""
    for path in tokenizer_files(source):
        shutil.copyfile(path, folder / path.name)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if path.exists() else {}
    write_json(path, settings | {"model_max_length": max_length})
