"""Loading a model's tokenizer, with the special tokens that batches and pairs of texts need.

A decoder's tokenizer usually has no padding token, and joins two texts with nothing between them.
"""

import functools
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from tokenizers.processors import TemplateProcessing
lazy from transformers import AutoTokenizer
lazy from transformers.models.auto import modeling_auto

from metalearn.errors import UserError, describe
from metalearn.files import write_json
from metalearn.model.pretrained import has_trained_head, read_config, tokenizer_files
from metalearn.paths import exists


@dataclass(frozen=True)
class _Loaded:
    tokenizer: Any
    is_changed: bool
    """Whether it differs from its files."""


def load_tokenizer(folder: Path) -> Any:
    return _loaded(folder).tokenizer


def export_tokenizer(source: Path, max_length: int, folder: Path) -> None:
    """Write the tokenizer, set so that transformers joins, pads and cuts texts as training did."""
    loaded = _loaded(source)
    if loaded.is_changed:
        loaded.tokenizer.save_pretrained(folder)
    else:
        for path in tokenizer_files(source):
            shutil.copyfile(path, folder / path.name)
    path = folder / "tokenizer_config.json"
    settings = json.loads(path.read_bytes()) if exists(path) else {}
    if loaded.is_changed:
        settings["padding_side"] = loaded.tokenizer.padding_side
    write_json(path, settings | {"model_max_length": max_length})


def is_decoder(config: dict[str, Any]) -> bool:
    """Whether its classifier reads the last token that is not padding."""
    return (
        config["model_type"] in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and config["model_type"] not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not config.get("is_encoder_decoder")
    )


def separates_pairs(tokenizer: Any) -> bool:
    """Whether a pair of texts gets a token between them."""
    first, second = (tokenizer.encode(text, add_special_tokens=False) for text in "ab")
    joined, pair = [*first, *second], tokenizer.encode("a", "b")
    return all(pair[start : start + len(joined)] != joined for start in range(len(pair)))


def _loaded(folder: Path) -> _Loaded:
    files = (path.stat() for path in (folder / "config.json", *tokenizer_files(folder)))
    return _load(folder, tuple((one.st_ino, one.st_size, one.st_ctime_ns) for one in files))


@functools.lru_cache(maxsize=2)
def _load(folder: Path, _state_of_files: tuple[Any, ...]) -> _Loaded:
    config = read_config(folder)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # Without its vocabulary's file, transformers builds one that has only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
        is_changed = _set_padding(tokenizer, config)
        # A trained head has learnt to read pairs as they are joined now.
        if not separates_pairs(tokenizer) and not has_trained_head(folder):
            is_changed |= _add_separator(tokenizer)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise UserError(f"cannot load the tokenizer in {folder} ({describe(error)})") from None
    return _Loaded(tokenizer, is_changed)


def _set_padding(tokenizer: Any, config: dict[str, Any]) -> bool:
    """Pad with a special token that the model has, on the side that its classifier expects."""
    before = tokenizer.pad_token_id, tokenizer.padding_side
    choices = [tokenizer.pad_token_id, config.get("pad_token_id")]
    if is_decoder(config):  # it finds a text's end by its own id, so that comes first
        choices.reverse()
    choices += [tokenizer.eos_token_id, *tokenizer.all_special_ids]
    known = range(config.get("vocab_size") or len(tokenizer))
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    chosen = next((one for one in choices if one in special and one in known), None)
    if chosen is None:
        raise ValueError("it has no special token to pad with")
    if chosen != tokenizer.pad_token_id:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(chosen)
    tokenizer.padding_side = "left" if config.get("summary_type") == "last" else "right"
    return before != (tokenizer.pad_token_id, tokenizer.padding_side)


def _add_separator(tokenizer: Any) -> bool:
    """Put the end-of-text token between two texts. Returns whether the tokenizer allows that."""
    separator = tokenizer.sep_token or tokenizer.eos_token or tokenizer.bos_token
    if not (separator and tokenizer.is_fast):
        return False
    alone = tokenizer("a")
    tokens, parts = alone.tokens(), alone.sequence_ids()
    start = parts.index(0)
    # With a token before the text, an empty text still has a state, and "no answer" has a place.
    before = tokens[:start] or [tokenizer.bos_token or separator]
    after = tokens[start + parts.count(0) :]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", separator, "$B", *after],
        special_tokens=[
            (token, tokenizer.convert_tokens_to_ids(token))
            for token in dict.fromkeys([*before, separator, *after])
        ],
    )
    return True
