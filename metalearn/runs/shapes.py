"""A starting model's shape, from its files' headers or its configuration. It needs no torch."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from safetensors import SafetensorError, safe_open

from metalearn.errors import UserError
from metalearn.model.pretrained import Pretrained, read_config, tokenizer_files, weight_files

# What a download may hold besides the encoder. A stage's model has its own heads in their place.
_NOT_ENCODER = re.compile(
    r"(^|\.)(pooler\.|position_ids$)|^(lm_|mask_|vocab_|discriminator_|generator_)"
    r"|^(cls|head|classifier|pre_classifier|qa_outputs|reasoning)\.|^decoder\.(weight|bias)"
)
_WORD_TABLE = re.compile(r"((word|tok)_embeddings?|embed_tokens|wte)\.weight$")
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe|shared)\.")
_XLM_R = {"vocab_size": 250_002, "max_position_embeddings": 514, "type_vocab_size": 1}
_XLM_R_SIZES = {
    "xlm-roberta-base": {"num_hidden_layers": 12, "hidden_size": 768},
    "xlm-roberta-large": {"num_hidden_layers": 24, "hidden_size": 1024},
    "xlm-roberta-xl": {"num_hidden_layers": 36, "hidden_size": 2560, "vocab_size": 250_880},
    "xlm-roberta-xxl": {"num_hidden_layers": 48, "hidden_size": 4096, "vocab_size": 250_880},
}


@dataclass(frozen=True)
class Encoder:
    """The shape of a starting model, without its heads."""

    parameters: int
    tensors: int
    layers: int
    width: int
    tokens: int
    """The rows of its word table."""
    table: int
    """The parameters of its word table."""
    matrix_sides: int
    """The rows and columns of all its layers' matrices: the size of a LoRA adapter of rank 1."""
    tokenizer_bytes: int = 14_200_000

    @property
    def body(self) -> int:
        """The parameters outside the word table."""
        return self.parameters - self.table

    def table_for(self, tokens: int | None) -> int:
        """The parameters of the word table when it is cut down to this many tokens."""
        return self.table // self.tokens * tokens if tokens and tokens < self.tokens else self.table

    @classmethod
    def read(cls, folder: Path) -> Encoder:
        shapes: dict[str, list[int]] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "np") as file:
                    names = file.keys()
                    shapes |= {name: file.get_slice(name).get_shape() for name in names}
            except SafetensorError as error:
                raise UserError(f"cannot read the weights in {path} ({error})") from None
        kept = {name: shape for name, shape in shapes.items() if not _NOT_ENCODER.search(name)}
        tables = [shapes[name] for name in shapes if _WORD_TABLE.search(name)]
        tokens, width = tables[0][:2] if tables else (0, 0)
        config = read_config(folder)
        return cls(
            parameters=sum(map(math.prod, kept.values())),
            tensors=len(kept),
            layers=Pretrained(folder, config, folder).layers or 1,
            width=config.get("hidden_size") or width,
            tokens=tokens,
            table=tokens * width,
            matrix_sides=sum(
                sum(shape)
                for name, shape in kept.items()
                if len(shape) == 2 and not _EMBEDDING.search(name)
            ),
            tokenizer_bytes=sum(path.stat().st_size for path in tokenizer_files(folder)),
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Encoder:
        """The shape that the config.json of a relative of BERT describes."""
        layers, width = config["num_hidden_layers"], config["hidden_size"]
        inner, tokens = config.get("intermediate_size", 4 * width), config["vocab_size"]
        layer = 4 * width**2 + 2 * width * inner + 9 * width + inner
        other_rows = config["max_position_embeddings"] + config.get("type_vocab_size", 0) + 2
        parameters = layers * layer + (tokens + other_rows) * width
        sides = layers * (10 * width + 2 * inner)
        return cls(parameters, 16 * layers + 5, layers, width, tokens, tokens * width, sides)

    @classmethod
    def assumed(cls, name: str) -> Encoder:
        """For a model that is not downloaded: the XLM-R of that name, or else XLM-R base."""
        stem = name.partition("@")[0].rpartition("/")[2]
        return cls.from_config(_XLM_R | _XLM_R_SIZES.get(stem, _XLM_R_SIZES["xlm-roberta-base"]))
