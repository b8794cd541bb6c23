"""Finding a model's files and knowing them by content. Nothing here needs torch."""

import functools
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from huggingface_hub import get_repo_discussions, snapshot_download
lazy from safetensors import SafetensorError, safe_open
lazy from transformers import AutoTokenizer

from metalearn.errors import NotOnDisk, NotPrepared, UserError, describe
from metalearn.files import digest, file_digest
from metalearn.model.description import (
    CONFIG_KEY,
    DESCRIPTION_FORMAT,
    HEAD_MODULES,
    Head,
    ModelDescription,
)
from metalearn.paths import exists, is_dir, is_file, matching

log = logging.getLogger(__name__)

# These count positions from after the padding index, which uses up two of them.
ROBERTA_FAMILY = ("roberta", "xlm-roberta", "camembert")
_CONVERTER = "SFconvertbot"
HEADS_FILE = "heads.safetensors"
_WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json", HEADS_FILE)
_TOKENIZER = ("*token*.json", "vocab.*", "merges.txt", "*.model", "*.codes")


@dataclass(frozen=True)
class Pretrained:
    """A model's folder on this machine."""

    folder: Path
    config: dict[str, Any]
    cache: Path

    @functools.cached_property
    def digest(self) -> str:
        """Names the model by its content. Reading all the weights for it takes a second or so."""
        return digest([self.config, self._digests(_WEIGHTS)])

    @functools.cached_property
    def tokenizer_digest(self) -> str:
        return digest([self.config["model_type"], self._digests(_TOKENIZER)])

    @functools.cached_property
    def description(self) -> ModelDescription:
        return read_description(self.folder)

    @property
    def revision(self) -> str | None:
        """The commit of a model from the hub."""
        return self.folder.name if self.folder.parent.name == "snapshots" else None

    def _digests(self, patterns: tuple[str, ...]) -> dict[str, str]:
        return {path.name: file_digest(path, self.cache) for path in _files(self.folder, patterns)}

    @property
    def layers(self) -> int | None:
        return self.config.get("num_hidden_layers", self.config.get("n_layers"))

    @property
    def max_length(self) -> int | None:
        positions = self.config.get("max_position_embeddings")
        if positions and self.config["model_type"] in ROBERTA_FAMILY:
            return positions - 2
        return positions


def find_model(name: str, cache: Path, download: bool = True) -> Pretrained:
    """`name` is a model's folder, a finished stage's folder, or a name on the hub."""
    folder = Path(name) if is_dir(Path(name)) else _from_hub(name, download)
    if exists(folder / "stage.json") and exists(folder / "result.json"):
        folder /= "model"
        if not exists(folder):
            raise UserError(f"{folder} was deleted, as its grid's keep_models asks")
    if not is_file(folder / "config.json"):
        raise UserError(f"model {name}: {folder} has no config.json")
    if not _files(folder, _WEIGHTS):
        raise UserError(
            f"model {name} has no safetensors weights, and pickled ones are never loaded. "
            "If you trust it, convert it with from_pretrained and save_pretrained"
        )
    if not tokenizer_files(folder):
        raise UserError(f"model {name}: {folder} has no tokenizer")
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except ValueError:
        config = None
    if not isinstance(config, dict) or "model_type" not in config:
        raise UserError(
            f"{folder / 'config.json'} is not the configuration of a transformers model"
        )
    return Pretrained(folder, config, cache)


def read_description(folder: Path) -> ModelDescription:
    """The description in a model's config.json or, if it has none, the heads that it shows."""
    config = json.loads((folder / "config.json").read_bytes())
    if CONFIG_KEY in config:
        if config[CONFIG_KEY]["format"] > DESCRIPTION_FORMAT:
            raise UserError(f"{folder} was exported by a newer metalearn, and needs one")
        return ModelDescription.model_validate(config[CONFIG_KEY])
    heads = []
    classes = config.get("architectures") or ["ForSequenceClassification"]
    labels = sorted((int(index), str(name)) for index, name in config.get("id2label", {}).items())
    named = any(name != f"LABEL_{index}" for index, name in labels)
    if named and len(labels) > 1 and classes[0].endswith("ForSequenceClassification"):
        heads.append(Head(type="classifier", labels=tuple(name for _, name in labels)))
    modules = set()
    for path in weight_files(folder):
        with suppress(SafetensorError), safe_open(path, "np") as file:  # loading reports damage
            modules |= {name.partition(".")[0] for name in file.keys()}  # noqa: SIM118
    heads += [Head(type=head) for head, module in HEAD_MODULES.items() if module in modules]
    return ModelDescription(heads=heads)


@functools.lru_cache(maxsize=1)
def load_tokenizer(folder: Path, _digest: str) -> Any:
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise UserError(f"cannot load the tokenizer in {folder} ({describe(error)})") from None


def weight_files(folder: Path) -> list[Path]:
    return [path for path in _files(folder, _WEIGHTS) if path.suffix == ".safetensors"]


def tokenizer_files(folder: Path) -> list[Path]:
    return _files(folder, _TOKENIZER)


def _files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in matching(folder, pattern)})


def _from_hub(name: str, download: bool) -> Path:
    if name.startswith((".", "/", "~")):
        raise NotOnDisk(f"model {name}: no such folder")
    repository, _, revision = name.partition("@")
    snapshot = functools.partial(
        snapshot_download,
        repository,
        revision=revision or None,
        allow_patterns=["config.json", *_WEIGHTS, *_TOKENIZER],
        ignore_patterns=["*/*"],
    )
    # A copy on disk comes first: compute nodes are often offline, and a model must not change under
    # its user.
    with suppress(FileNotFoundError, ValueError):
        folder = Path(snapshot(local_files_only=True))
        if all(_files(folder, patterns) for patterns in (("config.json",), _WEIGHTS, _TOKENIZER)):
            return folder
    if not download:
        raise NotPrepared(f"model {name} is not downloaded")
    log.info("Downloading %s", name)
    try:
        folder = Path(snapshot())
        if not revision and not _files(folder, _WEIGHTS):
            # For an older model with pickled weights alone, the hub's converter offers safetensors
            # in a pull request.
            offers = get_repo_discussions(
                repository, author=_CONVERTER, discussion_type="pull_request"
            )
            if offer := next(offers, None):
                log.info("Taking the safetensors weights of %s from %s", name, offer.git_reference)
                return Path(snapshot(revision=offer.git_reference))
        return folder
    except Exception as error:  # the hub client raises many unrelated types
        raise UserError(
            f"model {name} is no folder, and cannot be downloaded ({describe(error)})"
        ) from None
