"""What a model's config.json says of its heads and its training. Nothing here needs torch."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from metalearn.config.settings import Lengths
from metalearn.files import digest
from metalearn.records import Record

CONFIG_KEY = "metalearn"
DESCRIPTION_FORMAT = 1
# The module of each head that has no labels. transformers' QA models have the first too.
HEAD_MODULES = {"span": "qa_outputs", "reasoning": "reasoning", "ridge": "ridge_tuner"}
# Left out of config.json while it is empty, so that a model's digest does not change with it.
_UNLESS_EMPTY = Field(exclude_if=lambda value: not value)


class Head(Record):
    """The layers that turn the backbone's states into one kind of answer."""

    type: str
    """`classifier`, `span`, `reasoning`, or `ridge` for the ridge head's tuner."""
    labels: tuple[str, ...] = ()
    """A classifier's labels, in the order of its outputs."""

    @property
    def name(self) -> str:
        """Equal for classifiers with the same labels, in any order and letter case."""
        if not self.labels:
            return self.type
        return f"{self.type}-{digest(sorted(label.casefold() for label in self.labels))[:8]}"


RIDGE_HEAD = Head(type="ridge")


class SeenTask(Record):
    """A task that a model was trained on."""

    name: str
    kind: str
    language: str | None
    head: Head
    store: Path | None = None
    """Its training rows in the token cache. An exported model leaves this out."""
    unlabelled: Annotated[bool, _UNLESS_EMPTY] = False
    """Whether these were its unlabelled rows."""
    most_rows: Annotated[int | None, _UNLESS_EMPTY] = None
    """The limit on its labelled rows, if there was one. An exported model leaves this out too."""


class ModelDescription(Record):
    """The part of config.json that is ours. It travels with the model's folder."""

    format: int = DESCRIPTION_FORMAT
    heads: list[Head] = []
    """The first is the one that transformers loads."""
    history: list[SeenTask] = []
    teachers_history: Annotated[list[SeenTask], _UNLESS_EMPTY] = []
    """What its teachers, and theirs, were trained on."""
    lengths: Lengths | None = None
    precision: str = "auto"
    """The setting that its last stage was scored with."""
    base_model: str | None = None
    base_revision: str | None = None

    @property
    def learned_from(self) -> list[SeenTask]:
        """All that it has seen, itself or through a teacher."""
        return [*self.history, *self.teachers_history]
