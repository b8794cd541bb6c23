"""Which files make up a model, and fetching them from the hub. Nothing here needs torch."""

import functools
import logging
from contextlib import suppress
from pathlib import Path

lazy from huggingface_hub import constants, get_repo_discussions, snapshot_download

from metalearn.errors import NotOnDisk, NotPrepared, UserError, describe
from metalearn.files import write_text
from metalearn.model.adapter_folder import BASE_FILE, PEFT_CONFIG, PEFT_WEIGHTS, is_adapter
from metalearn.paths import matching

log = logging.getLogger(__name__)

_CONVERTER = "SFconvertbot"
# Our name, in the hub's cache, for the converter's pull request. Offline, nothing else tells it
# from a stranger's.
_CONVERTED = "metalearn-converted"
HEADS_FILE = "heads.safetensors"
WEIGHTS = ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json", HEADS_FILE)
_ADAPTER = (BASE_FILE, PEFT_CONFIG, PEFT_WEIGHTS)
TOKENIZER = ("*token*.json", "vocab.*", "merges.txt", "*.model", "*.codes")


def has_weights(folder: Path) -> bool:
    return is_adapter(folder) or bool(files_like(folder, WEIGHTS))


def files_like(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in matching(folder, pattern)})


def from_hub(name: str, download: bool) -> Path:
    if name.startswith((".", "/", "~")):
        raise NotOnDisk(f"model {name}: no such folder")
    repository, _, revision = name.partition("@")
    snapshot = functools.partial(
        snapshot_download,
        repository,
        revision=revision or None,
        allow_patterns=["config.json", *WEIGHTS, *_ADAPTER, *TOKENIZER],
        ignore_patterns=["*/*"],
    )
    # A copy on disk comes first: compute nodes are often offline, and a model must not change under
    # its user.
    for cached in [revision] if revision else [None, _CONVERTED]:
        with suppress(FileNotFoundError, ValueError):
            folder = Path(snapshot(revision=cached, local_files_only=True))
            needed = ("config.json",), (*WEIGHTS, PEFT_WEIGHTS), TOKENIZER
            if all(files_like(folder, patterns) for patterns in needed):
                return folder
    if not download:
        raise NotPrepared(f"model {name} is not downloaded")
    log.info("Downloading %s", name)
    # Some sites set a timeout of years to mean none, which overflows the client's socket call.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    try:
        folder = Path(snapshot())
        if not revision and not has_weights(folder):
            # For an older model with pickled weights alone, the hub's converter offers safetensors
            # in a pull request.
            offers = get_repo_discussions(
                repository, author=_CONVERTER, discussion_type="pull_request"
            )
            if offer := next(offers, None):
                log.info("Taking the safetensors weights of %s from %s", name, offer.git_reference)
                folder = Path(snapshot(revision=offer.git_reference))
                if files_like(folder, WEIGHTS):
                    write_text(folder.parents[1] / "refs" / _CONVERTED, folder.name)
        return folder
    except Exception as error:  # the hub client raises many unrelated types
        raise UserError(
            f"model {name} is no folder, and cannot be downloaded ({describe(error)})"
        ) from None
