"""The settings of a task: where its files are, and how to read them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, field_validator, model_validator

from metalearn.config.base import Names, Settings, one_or_many

LABELLED_SPLITS = ("train", "dev", "test")
SPLITS = (*LABELLED_SPLITS, "unlabelled")
# A setting that is left out of dumps while it is unset changes no cache key and no stored task.
_UNLESS_UNSET = Field(exclude_if=lambda value: value is None)


class ReadOptions(Settings):
    """How to read a file, where the file itself does not say."""

    columns: dict[str, str | PositiveInt | None] = {}
    """The column of each field: its name in the header, or its number from 1 in a file with no
    header. `language: null` ignores a language column. `hypothesis: null` marks an NLI task's
    `unlabelled` file as single texts."""
    labels: Names | dict[str | int, str | None] | None = None
    """The labels' names, in the order of the file's integers; or a map to them (null: no gold)."""
    quoting: Literal["auto", "csv", "none"] = "auto"
    """Whether `"` encloses a field (csv) or is ordinary text (none)."""
    sheet: str | None = None
    """The sheet of a workbook to read, where several hold such data."""
    key: Annotated[str | None, _UNLESS_UNSET] = None
    """The key to read, in a JSON object that holds a list of rows for each split."""
    passages: Annotated[str, Field(pattern=r"^[1-9]\d*-\d*$")] | None = None
    """For DROP, read only a range of the file's passages, counted from 1: like `1-4`, or `7-` for
    the rest."""

    @field_validator("columns")
    @classmethod
    def _only_optional_fields_are_null(cls, columns: dict[str, Any]) -> dict[str, Any]:
        for field, column in columns.items():
            if column is None and field not in ("language", "hypothesis"):
                raise ValueError(f"{field} needs a column's name or number")
        return columns

    @property
    def has_no_hypothesis(self) -> bool:
        """Whether `hypothesis: null` marks the file as single texts."""
        return "hypothesis" in self.columns and self.columns["hypothesis"] is None

    def takes(self, passage: int) -> bool:
        first, _, last = (self.passages or "1-").partition("-")
        return int(first) <= passage <= int(last or passage)


class Source(ReadOptions):
    """One file of examples: on disk, at a URL, or a split of a hub data set.

    A bare string is a path or URL.
    """

    path: Path | None = None
    """A file on disk."""
    url: str | None = None
    """A file to download."""
    sha256: str | None = None
    """The checksum that the file at `url` must have."""
    member: str | None = None
    """The file to take, where `url` is a zip archive."""
    hub: str | None = None
    """A data set on the Hugging Face hub."""
    revision: str | None = None
    """The hub data set's commit."""
    config: str | None = None
    """The hub data set's configuration."""
    split: str | None = None
    """The hub data set's split."""
    stand_in: str | None = None
    """A path under `data_dir` that replaces the download when it exists. Alone, it is a file that
    has no download."""
    label_file: Annotated[Source | None, _UNLESS_UNSET] = None
    """A source with one label on each line, where this one has a text on each line."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        if isinstance(value, str | Path):
            return {"url" if "://" in str(value) else "path": value}
        return value

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        origins = sum(origin is not None for origin in (self.path, self.url, self.hub))
        if origins > 1 or not (origins or self.stand_in):
            raise ValueError("give exactly one of path, url and hub")
        if self.member and not self.url:
            raise ValueError("member needs the url of a zip archive")
        if self.hub and not self.split:
            raise ValueError("a hub source needs a split")
        if self.label_file and any(one.hub or one.label_file for one in self.files()):
            raise ValueError("label_file is for two text files")
        return self

    def files(self) -> list[Source]:
        """One source for each file that this one is read from."""
        if self.label_file is None:
            return [self]
        return [self.model_copy(update={"label_file": None}), self.label_file]


Sources = Annotated[list[Source], BeforeValidator(one_or_many)]


class Task(ReadOptions):
    """A data set. Its `columns`, `labels` and `quoting` hold for each source that states none."""

    kind: str = "nli"
    """classification, nli, qa, drop (number-aware), drop-span (one span), or your own."""
    language: str | None = None
    """The language's code. From a file whose `language` column has several, only this one is read.

    For DROP it decides how numbers are read, and the default metric."""
    train: Sources = []
    """One source, or a list that is joined in order."""
    dev: Sources = []
    """The rows that models are chosen on."""
    test: Sources = []
    """The rows that only the final model sees."""
    unlabelled: Annotated[Sources, Field(exclude_if=lambda sources: not sources)] = []
    """Rows for a teacher to label, in a `distill` stage. Any labels in them are not read."""
    swap_facts: bool = False
    """For NLI, also train on three pairs made from each entailment, by replacing one of its rare
    words. In a `distill` stage, the teacher's entailments count too."""

    @model_validator(mode="after")
    def _swaps_need_nli(self) -> Self:
        if self.swap_facts and self.kind != "nli":
            raise ValueError(f"swap_facts is for NLI, and this is a {self.kind} task")
        return self

    def sources(self, split: str) -> list[Source]:
        shared = {name: getattr(self, name) for name in ReadOptions.model_fields}
        defaults = ReadOptions()
        return [
            source.model_copy(
                update={
                    key: value
                    for key, value in shared.items()
                    if getattr(source, key) == getattr(defaults, key)
                }
            )
            for source in getattr(self, split)
        ]
