"""The folder of a model that is a LoRA adapter, and where its base is. Nothing here needs torch.

It has peft's two files, our config.json and tokenizer, and lora.json, which names the base. The
base is always a whole model, so an adapter never needs another adapter.
"""

import json
from pathlib import Path
from typing import Self

lazy from huggingface_hub import constants

from metalearn.errors import UserError, describe
from metalearn.paths import exists
from metalearn.records import StoredRecord

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
BASE_FILE = "lora.json"
ORIGINAL_LINK = "original"
"""In the cache's copy of a model under other labels, a link to the model itself."""


class Base(StoredRecord):
    """What lora.json holds: the model that the adapter was trained on."""

    FORMAT = 1

    weights_digest: str
    hub: str | None = None
    """Its name and commit, if it came from the hub."""
    folders: list[Path] = []
    """Otherwise, where to look for it, in order. A relative path starts at the adapter's folder."""

    @classmethod
    def of(cls, adapter: Path) -> Self:
        try:
            return cls.read(adapter / BASE_FILE)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{adapter / BASE_FILE} is damaged ({describe(error)})") from None

    @classmethod
    def at(cls, folder: Path, weights_digest: str, adapter: Path) -> Self:
        """Describe the model in `folder`, for an adapter that is being written to `adapter`."""
        folder = (folder / ORIGINAL_LINK if exists(folder / ORIGINAL_LINK) else folder).resolve()
        repository = folder.parent.parent
        if repository.parent == Path(constants.HF_HUB_CACHE).resolve():
            name = repository.name.removeprefix("models--").replace("--", "/")
            return cls(weights_digest=weights_digest, hub=f"{name}@{folder.name}")
        relative = folder.relative_to(adapter.resolve(), walk_up=True)
        is_stage = exists(folder.parent / "stage.json")  # stages move together with their `out`
        folders = [relative, folder] if is_stage else [folder, relative]
        return cls(weights_digest=weights_digest, folders=folders)

    def find(self, adapter: Path) -> Path | None:
        """The first of `folders` that holds a model."""
        places = ((adapter.resolve() / folder).resolve() for folder in self.folders)
        return next((place for place in places if exists(place / "config.json")), None)


def is_adapter(folder: Path) -> bool:
    return exists(folder / BASE_FILE)


def read_scale(adapter: Path) -> float:
    """What the adapter's updates are multiplied by."""
    try:
        config = json.loads((adapter / PEFT_CONFIG).read_bytes())
        return config["lora_alpha"] / config["r"]
    except (FileNotFoundError, ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"cannot read {adapter / PEFT_CONFIG} ({describe(error)})") from None
