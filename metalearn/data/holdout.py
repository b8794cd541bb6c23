"""Keeping the passages of test sets out of all that a model is trained or chosen on."""

import hashlib
from collections.abc import Iterable

import numpy as np

from metalearn.data.store import TokenStore


def passage_keys(text: str, name: str | None) -> tuple[int, int]:
    """A passage is known by its text, and in a translation by its id. With no id, the second is the text's too."""
    text = "".join(text.casefold().split())
    return _key(f"text {text}"), _key(f"id {name}" if name else f"text {text}")


def in_test_sets(store: TokenStore, language: str | None, tests: Iterable[tuple[TokenStore, str | None]]) -> np.ndarray:
    """Which sequences have a passage of one of the `tests`. Within a language, only the text counts."""
    found = np.zeros(len(store), bool)
    for test, test_language in tests:
        if store.passages is not None and test.passages is not None:
            for column in (0,) if language == test_language else (0, 1):
                found |= np.isin(store.passages[:, column], test.passages[:, column])
    return found


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)
