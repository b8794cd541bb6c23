"""What it takes to make new training tasks out of a stage's own, with the help of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from metalearn.data.corpus import Corpus
from metalearn.engine.signals import StopRequest
from metalearn.tasks.base import TaskKind
lazy from metalearn.engine.world import World

Pools = list[np.ndarray]
"""A task's examples, as one array for each label."""


class SourceInputs(NamedTuple):
    """What a task source is given."""

    corpus: Corpus
    """The examples to make tasks from, under `model`'s tokenizer."""
    labels: tuple[str, ...]
    model: Path
    cache: Path
    """A folder that every stage with this model, data and precision shares."""
    folder: Path
    """The stage's own folder, for a description of the tasks."""
    seed: int
    precision: str
    world: "World"  # noqa: UP037 (unquoted, it would resolve the lazy name and load torch)
    stop: StopRequest


class TaskSource(ABC):
    """Replaces a stage's tasks with ones made from their examples."""

    setting: ClassVar[str]
    """The stage's section of settings for it. That section's `model` is the helping model."""
    title: ClassVar[str]

    @abstractmethod
    def check_kinds(self, kinds: Mapping[str, TaskKind]) -> None:
        """Raise a UserError if it cannot work on these tasks."""

    @abstractmethod
    def make_tasks(self, inputs: SourceInputs) -> dict[str, Pools]:
        """The new tasks, as numbers in `inputs.corpus`. Called on every rank."""
