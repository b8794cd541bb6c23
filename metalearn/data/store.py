"""Tokenised examples in memory-mapped files, which ranks and jobs share."""

import copy
import functools
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from metalearn.files import publishing
from metalearn.paths import matching

FORMAT = 1
TEXTS_FILE = "texts.json"
"""Each row's text. It is added to a store when the ridge head or a teacher first needs it."""
_PER_SEQUENCE = (
    "lengths",
    "classes",
    "targets",
    "rows",
    "starts",
    "table_starts",
    "keys",
    "passages",
)


@dataclass(frozen=True)
class Encoded:
    """Tokenised sequences laid end to end.

    An example is one sequence, or several windows that share its row.
    """

    arrays: dict[str, np.ndarray]
    """For each token: ids, types, and any of the kind's own.

    For each sequence: lengths, rows, targets, classes (-1 if it cannot be trained on), its
    example's key, and perhaps its passage's. Targets that vary in size are `tables`, laid end to
    end, and `targets` has their heights. A soft label is a target of each label's probability.
    """
    notes: dict[int, dict[str, Any]]
    """By row: whatever else decoding and scoring need."""

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        listed = list(parts)
        arrays = {
            name: np.concatenate([part.arrays[name] for part in listed])
            for name in listed[0].arrays
        }
        return cls(arrays, {row: note for part in listed for row, note in part.notes.items()})


def write_store(folder: Path, encoded: Encoded, skipped: Mapping[str, int]) -> None:
    notes = json.dumps(encoded.notes)
    content = hashlib.sha256(notes.encode())
    with publishing(folder) as scratch:
        scratch.mkdir()
        vocabulary = np.flatnonzero(np.bincount(encoded.arrays["ids"]))
        for name, array in (encoded.arrays | {"vocabulary": vocabulary}).items():
            np.save(scratch / f"{name}.npy", array)
            content.update(array.tobytes())
        (scratch / "notes.json").write_text(notes)
        facts = {"format": FORMAT, "digest": content.hexdigest(), "skipped": skipped}
        (scratch / "store.json").write_text(json.dumps(facts))


def store_facts(folder: Path) -> dict[str, Any]:
    """A store's `digest`, and the rows that were `skipped`."""
    return json.loads((folder / "store.json").read_text())


class TokenStore:
    """The tokenised sequences of one split of one task."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], notes: Callable[[], dict[int, dict[str, Any]]]
    ) -> None:
        self.arrays = arrays
        self.notes = functools.cache(notes)
        self.lengths = arrays["lengths"]
        self.classes = arrays["classes"]
        self.targets = arrays["targets"]
        self.rows = arrays["rows"]
        self.keys = arrays.get("keys")
        self.passages = arrays.get("passages")
        self.starts = self.lengths.cumsum() - self.lengths
        self.table_starts = self.targets.cumsum() - self.targets if "tables" in arrays else None

    @classmethod
    def open(cls, folder: Path) -> Self:
        return cls(
            {
                path.stem: np.asarray(np.load(path, mmap_mode="r"))
                for path in matching(folder, "*.npy")
            },
            lambda: {
                int(row): note
                for row, note in json.loads((folder / "notes.json").read_text()).items()
            },
        )

    @classmethod
    def in_memory(cls, encoded: Encoded) -> Self:
        return cls(encoded.arrays, lambda: encoded.notes)

    def tokens(self, name: str, sequence: int) -> np.ndarray:
        return self.arrays[name][self.starts[sequence] :][: self.lengths[sequence]]

    def target(self, sequence: int) -> np.ndarray:
        if self.table_starts is None:
            return self.targets[sequence]
        return self.arrays["tables"][self.table_starts[sequence] :][: self.targets[sequence]]

    def __len__(self) -> int:
        return len(self.lengths)

    def at_most(self, count: int | None) -> Self:
        """A random subset of the examples, the same for every seed."""
        if count is None:
            return self
        return self._of_rows(np.random.default_rng(0).permutation(np.unique(self.rows))[:count])

    def per_class(self, count: int, random: np.random.Generator) -> Self:
        """Return a random subset with `count` examples of each class.

        From the same generator state, a larger count gives a superset of a smaller one.
        """
        pools = [np.unique(self.rows[self.classes == label]) for label in np.unique(self.classes)]
        return self._of_rows(np.concatenate([random.permutation(pool)[:count] for pool in pools]))

    def where(self, kept: np.ndarray) -> Self:
        if kept.all():
            return self
        subset = copy.copy(self)
        for name in _PER_SEQUENCE:
            if (values := getattr(self, name)) is not None:
                setattr(subset, name, values[kept])
        return subset

    def _of_rows(self, rows: np.ndarray) -> Self:
        return self.where(np.isin(self.rows, rows))
