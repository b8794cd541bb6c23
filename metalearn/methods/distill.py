"""Distillation: ordinary training on rows that a teacher has labelled, and on any labelled ones.

The teacher works before the first step, in `runs/pseudo_labels.py`. So a step is a supervised one,
whose targets may be soft: the loss is the cross entropy with the teacher's probabilities.
"""

import math
from collections.abc import Mapping

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from metalearn.config.base import Names
from metalearn.config.settings import Fraction
from metalearn.data.corpus import Corpus
from metalearn.errors import UserError
from metalearn.methods.supervised import Supervised, SupervisedSettings
from metalearn.tasks.base import TaskKind

TAUGHT = "/unlabelled"
"""Added to a task's name, it names the task's teacher-labelled rows in the corpus and the log."""


class DistillSettings(SupervisedSettings):
    """What `method: distill` takes."""

    teacher: str | None = None
    """A model's folder or hub name, or a finished stage's folder, which may be given as a path
    under `out`. The default is the model that the stage starts from: self-training."""
    teacher_labels: Names | None = None
    """The names of the teacher's outputs, in order, where it calls them LABEL_0 and so on."""
    teacher_temperature: PositiveFloat | None = None
    """The teacher's logits are divided by this. The default is 1, or 0.5 in self-training, where
    the model's own probabilities would teach it nothing."""
    keep: float | None = Field(None, gt=0, le=1)
    """The share of the rows to learn from: the teacher's most confident, within each label or type
    of answer that it gave. The default is 0.5, or 1 with another teacher's soft labels."""
    fresh_pairs: NonNegativeFloat = 0.0
    """For pairs of texts: how many more to make for each unlabelled row, by pairing afresh."""
    swapped_pairs: NonNegativeFloat = 0.0
    """How many more to make for each unlabelled row, by swapping a fact."""
    labelled_share: Fraction = 0.125
    """Labelled rows are repeated until they are at least this share of an epoch."""

    @property
    def chosen_temperature(self) -> float:
        return self.teacher_temperature or (1.0 if self.teacher else 0.5)

    @property
    def asked_per_row(self) -> float:
        """The most rows that the teacher labels, for each unlabelled one."""
        return 1 + self.fresh_pairs + self.swapped_pairs

    def kept_share(self, kind: TaskKind) -> float:
        return self.keep or (1.0 if self.teacher and kind.takes_soft_labels else 0.5)


class Distill(Supervised):
    """Takes one step on each batch of the labelled and the teacher-labelled rows."""

    Settings = DistillSettings

    @classmethod
    def examples_in_an_epoch(cls, settings: SupervisedSettings, corpus: Corpus) -> np.ndarray:
        assert isinstance(settings, DistillSettings)
        is_taught = np.array([name.endswith(TAUGHT) for name in corpus.names])[corpus.tasks]
        labelled, taught = np.flatnonzero(~is_taught), np.flatnonzero(is_taught)
        repeats = labelled_repeats(len(labelled), len(taught), settings.labelled_share)
        return np.concatenate([np.tile(labelled, repeats), taught])


def labelled_repeats(labelled: int, taught: int, share: float) -> int:
    """How many times each labelled row comes in an epoch."""
    wanted = taught * share / (1 - share)
    return max(1, math.ceil(wanted / labelled)) if labelled else 1


def check_teachable(settings: DistillSettings, kinds: Mapping[str, TaskKind]) -> None:
    """Raise a UserError unless a teacher can label tasks of these kinds, as the settings ask."""
    for task, kind in kinds.items():
        if type(kind).as_gold is TaskKind.as_gold:
            raise UserError(f"{task} is a {kind.name} task, whose kind has no `as_gold` to distill")
    has_classes = any(kind.head == "classifier" for kind in kinds.values())
    if (settings.fresh_pairs or settings.swapped_pairs) and not has_classes:
        raise UserError("fresh_pairs and swapped_pairs are for pairs of texts, not for questions")
