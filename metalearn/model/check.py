"""The check at launch that a model can do what is asked of it. A pass is kept in the cache."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version

from metalearn.errors import UserError
from metalearn.files import digest, write_text
from metalearn.model.description import Head
from metalearn.model.pretrained import Pretrained
from metalearn.paths import exists
lazy from metalearn.model.trial import Trial

# Raise this when the trial, or the code that it tries, changes.
_VERSION = 3


@dataclass(frozen=True)
class Use:
    """What a stage or an evaluation asks of a model."""

    heads: Sequence[Head]
    """The first is the one that transformers must load."""
    longest: int
    """The most tokens in a sequence."""
    prototypes: bool = False
    """Whether prototypes become the classifier's output layer."""
    by_layer: bool = False
    """Whether layers are frozen, or have rates of their own."""


def check_model(name: str, model: Pretrained, use: Use) -> None:
    """Raise a UserError unless the model trains, exports and loads again with the same outputs."""
    asked = asdict(use) | {"heads": [head.type for head in use.heads]}
    libraries = [version("transformers"), version("torch")]
    key = digest([_VERSION, libraries, model.config, model.tokenizer_digest, asked])
    passed = model.cache / "checked" / key[:24]
    if exists(passed):
        return
    try:
        Trial(model, use.heads, use.longest).run(use.prototypes, use.by_layer)
    except UserError as error:
        raise UserError(f"model {name} ({model.config['model_type']}): {error}") from None
    with suppress(OSError):  # predicting needs no cache that it can write to
        write_text(passed, name)
