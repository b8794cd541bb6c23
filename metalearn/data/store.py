"""Tokenised examples in memory-mapped files, which ranks and jobs share."""

import hashlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from metalearn.data.examples import Examples
from metalearn.files import publishing

FORMAT = 1
_CHUNK = 8192

Tokenize = Callable[[list[str], list[str]], Mapping[str, Sequence[Sequence[int]]]]


def write_store(folder: Path, examples: Examples, tokenize: Tokenize) -> None:
    ids, types, lengths = [], [], [0]
    for start in range(0, len(examples), _CHUNK):
        encoded = tokenize(examples.first[start : start + _CHUNK], examples.second[start : start + _CHUNK])
        lengths += map(len, encoded["input_ids"])
        ids.append(np.fromiter(itertools.chain.from_iterable(encoded["input_ids"]), np.int32))
        if "token_type_ids" in encoded:
            types.append(np.fromiter(itertools.chain.from_iterable(encoded["token_type_ids"]), np.uint8))
    tokens = np.concatenate(ids)
    arrays: dict[str, np.ndarray] = {
        "ids": tokens,
        "types": np.concatenate(types) if types else np.zeros(len(tokens), np.uint8),
        "offsets": np.cumsum(lengths),
        "labels": np.array(examples.labels),
        "rows": np.array(examples.rows),
        "vocabulary": np.flatnonzero(np.bincount(tokens)),
    }
    content = hashlib.sha256()
    with publishing(folder) as scratch:
        scratch.mkdir()
        for name, array in arrays.items():
            np.save(scratch / f"{name}.npy", array)
            content.update(array.data)
        facts = {"format": FORMAT, "digest": content.hexdigest(), "skipped": examples.skipped}
        (scratch / "store.json").write_text(json.dumps(facts))


class TokenStore:
    """One split of one task, or a fixed random subset of it when it has more than `max_rows`."""

    def __init__(self, folder: Path, max_rows: int | None = None) -> None:
        def load(name: str) -> np.ndarray:
            return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

        facts = json.loads((folder / "store.json").read_text())
        self.digest: str = facts["digest"]
        self.skipped: dict[str, int] = facts["skipped"]
        self.ids, self.types, self.vocabulary = load("ids"), load("types"), load("vocabulary")
        offsets = load("offsets")
        kept: slice | np.ndarray = slice(None)
        if max_rows is not None and max_rows < len(offsets) - 1:
            kept = np.sort(np.random.default_rng(0).permutation(len(offsets) - 1)[:max_rows])
        self.starts, self.lengths = offsets[:-1][kept], np.diff(offsets)[kept]
        self.labels, self.rows = load("labels")[kept], load("rows")[kept]

    def __len__(self) -> int:
        return len(self.labels)
