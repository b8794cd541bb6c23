"""A stand-in for a model: the same architecture with narrow layers, and random weights."""

import math
import re
from pathlib import Path
from typing import Any

import torch
lazy from transformers import AutoConfig, AutoModelForSequenceClassification

from metalearn.files import write_json
from metalearn.model.export import save_on_any_rank
from metalearn.model.pretrained import Pretrained, tokenizer_files
from metalearn.model.tokenizer import load_tokenizer

_WIDTHS = re.compile(
    r".*(hidden|intermediate|embedding)_size|(.*_)?dim|d_(model|ff|kv|head|inner)|n_(embd|inner)"
)
_UNITS_IN_A_HEAD = 8


def write_shrunken(model: Pretrained, folder: Path) -> None:
    """Write the stand-in. Raises transformers' own error if it cannot run at this width."""
    whole = AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
    head = getattr(whole, "head_dim", None) or whole.hidden_size // whole.num_attention_heads
    factor = math.gcd(whole.hidden_size, max(1, head // _UNITS_IN_A_HEAD))
    settings: dict[str, Any] = {
        key: max(1, value // factor) if type(value) is int and _WIDTHS.fullmatch(key) else value
        for key, value in model.config.items()
    }
    if "attention_window" in settings:  # Longformer pads every text to it
        settings["attention_window"] = _UNITS_IN_A_HEAD
    write_json(folder / "config.json", settings)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    classifier = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        classifier(**load_tokenizer(model.folder)("a b", "c d", return_tensors="pt"))
    save_on_any_rank(classifier.base_model, folder)
    for path in tokenizer_files(model.folder):
        (folder / path.name).symlink_to(path.resolve())
