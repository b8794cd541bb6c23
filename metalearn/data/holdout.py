"""Finding what a test set shares with the data that a model is trained or chosen on."""

import hashlib
from collections.abc import Iterable

import numpy as np

from metalearn.data.languages import same_language
from metalearn.data.store import TokenStore


def example_key(first: str, second: str) -> int:
    """Return a hash of an example's two texts that ignores letter case and spacing."""
    return _key(f"{_bare(first)}\n{_bare(second)}")


def passage_keys(text: str, name: str | None) -> tuple[int, int]:
    """Return hashes of a passage's text and of its id, which also matches its translations.

    With no id, both are the hash of the text.
    """
    return _key(f"text {_bare(text)}"), _key(f"id {name}" if name else f"text {_bare(text)}")


def rows_also_in(test: TokenStore, others: Iterable[TokenStore]) -> int:
    """How many of a test set's rows occur in any of the `others`."""
    return len(np.unique(test.rows[also_in(test, others)]))


def also_in(store: TokenStore, others: Iterable[TokenStore]) -> np.ndarray:
    """Return a mask of the sequences whose example occurs in any of the `others`."""
    found = np.zeros(len(store), bool)
    if store.keys is not None:
        order = np.sort(store.keys)  # usually a test set, and so the small one
        for keys in (other.keys for other in others if other.keys is not None):
            nearest = order[order.searchsorted(keys).clip(max=len(order) - 1)]
            found |= np.isin(store.keys, nearest[nearest == keys])
    return found


def in_test_sets(
    store: TokenStore, language: str | None, tests: Iterable[tuple[TokenStore, str | None]]
) -> np.ndarray:
    """Return a mask of the sequences whose passage is also in one of the `tests`.

    Passages match by text and, between different languages, by id too.
    """
    found = np.zeros(len(store), bool)
    for test, test_language in tests:
        if store.passages is not None and test.passages is not None:
            for column in (0,) if same_language(language, test_language) else (0, 1):
                found |= np.isin(store.passages[:, column], test.passages[:, column])
    return found


def _bare(text: str) -> str:
    return "".join(text.casefold().split())


def _key(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], signed=True)
