"""Reading a tokenizer's files as transformers does, but building its vocabulary only once.

A tokenizer class that builds its own backend, as XLM-R's does, first has transformers build another
from tokenizer.json, only to read three settings from it. That is half of the time to load it.
"""

import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any
lazy from unittest import mock

from pydantic import BaseModel
lazy from tokenizers import Tokenizer
lazy from transformers import AutoTokenizer, tokenization_utils_tokenizers


class _Settings(BaseModel):
    """Those three settings, in tokenizer.json."""

    post_processor: Any = None
    padding: Any = None
    truncation: Any = None


def read_tokenizer(folder: Path) -> Any:
    """What `AutoTokenizer.from_pretrained` gives."""
    # The shortcut fails if transformers wants more of the first backend, or the files are damaged.
    with suppress(Exception):
        module = tokenization_utils_tokenizers
        convert = module.TokenizersBackend.convert_to_native_format.__func__
        builder = SimpleNamespace(from_file=_read_settings, from_str=Tokenizer.from_str)

        def convert_quickly(cls: type, **options: Any) -> Any:
            with mock.patch.object(module, "TokenizerFast", builder):
                return convert(cls, **options)

        with mock.patch.object(
            module.TokenizersBackend, "convert_to_native_format", classmethod(convert_quickly)
        ):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _read_settings(path: str) -> SimpleNamespace:
    settings = _Settings.model_validate_json(Path(path).read_bytes()).model_dump()
    no_words = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
    backend = Tokenizer.from_str(json.dumps(settings | {"model": no_words}))
    return SimpleNamespace(**{name: getattr(backend, name) for name in settings})
