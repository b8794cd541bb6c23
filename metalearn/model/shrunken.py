"""A stand-in for a model: the same architecture with narrow layers, and random weights."""

from pathlib import Path

import torch
lazy from transformers import AutoConfig, AutoModelForSequenceClassification

from metalearn.files import write_json
from metalearn.model.export import save_on_any_rank
from metalearn.model.narrow import UNITS_IN_A_HEAD, narrowed
from metalearn.model.pretrained import Pretrained, tokenizer_files
from metalearn.model.tokenizer import load_tokenizer


def write_shrunken(model: Pretrained, folder: Path) -> None:
    """Write the stand-in. Raises transformers' own error if it cannot run at this width."""
    whole = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
    settings = narrowed(model.config, whole)
    if "attention_window" in settings:  # Longformer pads every text to it
        settings["attention_window"] = UNITS_IN_A_HEAD
    write_json(folder / "config.json", settings)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        classifier(**load_tokenizer(model.folder)("a b", "c d", return_tensors="pt"))
    save_on_any_rank(classifier.base_model, folder)
    for path in tokenizer_files(model.folder):
        (folder / path.name).symlink_to(path.resolve())
