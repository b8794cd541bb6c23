from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from metalearn.config.settings import Layout
from metalearn.data.examples import Examples
from metalearn.data.store import TokenStore

if TYPE_CHECKING:
    from torch import Tensor


class TaskKind(ABC):
    version: int
    """Raised whenever the same file would give other examples, so that no cache outlives the change."""
    labels: tuple[str, ...]
    metric: str
    """The score that models are chosen by. Higher is better."""

    def class_sizes(self, labels: np.ndarray | list[int]) -> dict[str, int]:
        counts = np.bincount(np.asarray(labels, int), minlength=len(self.labels))
        return dict(zip(self.labels, counts.tolist(), strict=True))

    @abstractmethod
    def read(self, path: Path, layout: Layout, language: str | None, into: Examples) -> None:
        """Add a file's examples to `into`, and count there the rows that are skipped."""

    @abstractmethod
    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each example's loss."""

    @abstractmethod
    def scores(self, logits: np.ndarray, store: TokenStore) -> dict[str, float]:
        """`n`, and each metric in percent."""

    @abstractmethod
    def predictions(self, logits: np.ndarray, store: TokenStore) -> list[dict[str, Any]]:
        """A record for each example."""
