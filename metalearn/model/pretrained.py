"""Finding a model's files and knowing them by content. Nothing here needs torch."""

import functools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from safetensors import SafetensorError, safe_open

from metalearn.errors import UserError
from metalearn.files import digest, file_digest
from metalearn.model.adapter_folder import (
    BASE_FILE,
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    Base,
    is_adapter,
    read_scale,
)
from metalearn.model.description import (
    CONFIG_KEY,
    DESCRIPTION_FORMAT,
    HEAD_MODULES,
    Head,
    ModelDescription,
)
from metalearn.model.hub import HEADS_FILE, TOKENIZER, WEIGHTS, files_like, from_hub, has_weights
from metalearn.paths import exists, is_dir, is_file

ROBERTA_FAMILY = ("roberta", "xlm-roberta", "camembert")
# These count positions from after the padding token's id, and so take fewer than they have.
_POSITIONS_AFTER_PADDING = (
    *ROBERTA_FAMILY,
    "data2vec-text",
    "esm",
    "ibert",
    "layoutlmv3",
    "lilt",
    "longformer",
    "luke",
    "markuplm",
    "roberta-prelayernorm",
    "xlm-roberta-xl",
    "xmod",
)
_CLASSIFIER_MODULES = {"classifier", "classification_head", "score", "logits_proj"}


def position_before_first(model_type: str, pad_token_id: int | None) -> int | None:
    """The padding token's id, for a model that counts positions on from it and not from 0."""
    if model_type == "mpnet":  # its id is 1, whatever the configuration says
        return 1
    return (pad_token_id or 0) if model_type in _POSITIONS_AFTER_PADDING else None


@dataclass(frozen=True)
class Pretrained:
    """A model's folder on this machine."""

    folder: Path
    config: dict[str, Any]
    cache: Path

    @functools.cached_property
    def digest(self) -> str:
        """Names the model by its content. Reading all the weights for it takes a second or so."""
        if is_adapter(self.folder):
            own = self._digests((PEFT_WEIGHTS, HEADS_FILE))
            base = Base.of(self.folder).weights_digest  # find_model has checked it
            return digest([self.config, own, read_scale(self.folder), base])
        return digest([self.config, self._digests(WEIGHTS)])

    @functools.cached_property
    def tokenizer_digest(self) -> str:
        """Names all that decides which tokens a text gives."""
        parts = [self.config["model_type"], self._digests(TOKENIZER)]
        if self.config["model_type"] not in ("bert", *ROBERTA_FAMILY):
            parts.append(has_trained_head(self.folder))  # or else it may be given a separator
        return digest(parts)

    @functools.cached_property
    def description(self) -> ModelDescription:
        return read_description(self.folder)

    @functools.cached_property
    def unnamed_outputs(self) -> int:
        """How many outputs its classifier has, if it calls them LABEL_0 and so on. Otherwise 0."""
        if is_exported(self.config):
            return 0
        labels = classifier_labels(self.folder)
        return len(labels) if len(labels) > 1 and not _are_named(labels) else 0

    @property
    def revision(self) -> str | None:
        """The commit of a model from the hub."""
        if self.folder.parent.name == "snapshots":
            return self.folder.name
        return self.description.base_revision

    def _digests(self, patterns: tuple[str, ...]) -> dict[str, str]:
        return {
            path.name: file_digest(path, self.cache) for path in files_like(self.folder, patterns)
        }

    @property
    def layers(self) -> int | None:
        return self._first_of("num_hidden_layers", "n_layers", "n_layer", "num_layers")

    @property
    def max_length(self) -> int | None:
        """The most tokens that it reads at once, if it has a limit."""
        positions = self._first_of("max_position_embeddings", "n_positions", "max_seq_len")
        if not positions or positions < 0:
            return None
        start = position_before_first(self.config["model_type"], self.config.get("pad_token_id", 1))
        return positions if start is None else positions - start - 1

    def _first_of(self, *keys: str) -> int | None:
        return next((self.config[key] for key in keys if type(self.config.get(key)) is int), None)


def find_model(name: str, cache: Path, download: bool = True) -> Pretrained:
    """`name` is a model's folder, a finished stage's folder, or a name on the hub."""
    folder = Path(name) if is_dir(Path(name)) else from_hub(name, download)
    if exists(folder / "stage.json") and exists(folder / "result.json"):
        folder /= "model"
        if not exists(folder):
            raise UserError(f"{folder} was deleted, as its grid's keep_models asks")
    if is_adapter(folder):
        _require_same_base(folder, cache, download)
    elif exists(folder / PEFT_CONFIG) and not has_weights(folder):
        raise UserError(
            f"model {name} is an adapter that metalearn did not train. "
            "Make a whole model of it, with peft's merge_and_unload and save_pretrained"
        )
    if not is_file(folder / "config.json"):
        raise UserError(f"model {name}: {folder} has no config.json")
    if not has_weights(folder):
        raise UserError(
            f"model {name} has no safetensors weights, and pickled ones are never loaded. "
            "If you trust it, convert it with from_pretrained and save_pretrained"
        )
    if not tokenizer_files(folder):
        raise UserError(f"model {name}: {folder} has no tokenizer")
    return Pretrained(folder, read_config(folder), cache)


def base_folder(folder: Path, download: bool = False) -> Path:
    """Where a model's whole weights are: in its own folder or, for an adapter, in its base's."""
    if not is_adapter(folder):
        return folder
    base = Base.of(folder)
    if base.hub:
        return from_hub(base.hub, download)
    if found := base.find(folder):
        return found
    place = next((one for one in base.folders if one.is_absolute()), "a folder")
    raise UserError(
        f"{folder} is a LoRA adapter of the model in {place}, which is gone. "
        f"Put that back, or write its new place under `folders` in {folder / BASE_FILE}"
    )


def weights_digest(folder: Path, cache: Path | None) -> str:
    """Names a whole model's weights by their content."""
    return digest({path.name: file_digest(path, cache) for path in weight_files(folder)})


def _require_same_base(adapter: Path, cache: Path, download: bool) -> None:
    base = base_folder(adapter, download)
    if is_adapter(base) or weights_digest(base, cache) != Base.of(adapter).weights_digest:
        raise UserError(
            f"{adapter} is a LoRA adapter of the model in {base}, whose weights have changed. "
            "Put the old ones back, or train the adapter again"
        )


def base_of(name: str, model: Pretrained) -> tuple[str, str | None]:
    """The name and revision of the pretrained model that this one is, or was trained from."""
    if model.description.base_model is not None:
        return model.description.base_model, model.description.base_revision
    return Path(name).name if Path(name).is_absolute() else name.partition("@")[0], model.revision


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except ValueError:
        config = None
    if not isinstance(config, dict) or "model_type" not in config:
        raise UserError(
            f"{folder / 'config.json'} is not the configuration of a transformers model"
        )
    return config


def read_description(folder: Path) -> ModelDescription:
    """The description in a model's config.json or, if it has none, the heads that it shows."""
    config = read_config(folder)
    if CONFIG_KEY in config:
        if config[CONFIG_KEY]["format"] > DESCRIPTION_FORMAT:
            raise UserError(f"{folder} was exported by a newer metalearn, and needs one")
        return ModelDescription.model_validate(config[CONFIG_KEY])
    heads, labels, modules = [], classifier_labels(folder), _top_modules(folder)
    if len(labels) > 1 and _are_named(labels):
        heads.append(Head(type="classifier", labels=labels))
    if config["model_type"] == "modernbert":
        # Version 0.1.0 trained this layer without the hidden layer that transformers puts under it.
        modules.discard(HEAD_MODULES["span"])
    if "classifier" in modules and answers_questions(config):
        modules.add(HEAD_MODULES["span"])
    heads += [Head(type=head) for head, module in HEAD_MODULES.items() if module in modules]
    return ModelDescription(heads=heads)


def is_exported(config: dict[str, Any]) -> bool:
    """Whether any version of metalearn wrote it."""
    return CONFIG_KEY in config or "task_kind" in config


def answers_questions(config: dict[str, Any]) -> bool:
    return any(name.endswith("ForQuestionAnswering") for name in config.get("architectures") or [])


def has_trained_head(folder: Path) -> bool:
    return bool(read_description(folder).heads or classifier_labels(folder))


def classifier_labels(folder: Path) -> tuple[str, ...]:
    """What transformers calls the outputs of the folder's classifier, or () if it has none."""
    config = read_config(folder)
    classes = config.get("architectures") or ["ForSequenceClassification"]
    is_classifier = classes[0].endswith("ForSequenceClassification")
    if not is_classifier or not _CLASSIFIER_MODULES & _top_modules(folder):
        return ()
    if names := config.get("id2label"):
        return tuple(str(names[number]) for number in sorted(names, key=int))
    return tuple(f"LABEL_{number}" for number in range(config.get("num_labels", 2)))


def _are_named(labels: tuple[str, ...]) -> bool:
    return not all(re.fullmatch(r"LABEL_\d+", label, re.IGNORECASE) for label in labels)


def _top_modules(folder: Path) -> set[str]:
    modules = set()
    for path in weight_files(folder):
        with suppress(SafetensorError), safe_open(path, "np") as file:  # loading reports damage
            modules |= {name.partition(".")[0] for name in file.keys()}  # noqa: SIM118
    return modules


def model_files(folder: Path) -> list[Path]:
    """The weights and the tokenizer of a whole model."""
    return files_like(folder, (*WEIGHTS, *TOKENIZER))


def weight_files(folder: Path) -> list[Path]:
    """For an adapter, those of its base."""
    return [
        path for path in files_like(base_folder(folder), WEIGHTS) if path.suffix == ".safetensors"
    ]


def tokenizer_files(folder: Path) -> list[Path]:
    return files_like(folder, TOKENIZER)
