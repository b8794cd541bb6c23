"""The labels of a grid's cells, kept true when an override replaces what a row or an axis sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from metalearn.config.documents import Document
from metalearn.config.overrides import merge
from metalearn.config.stages import STAGE_SECTIONS
from metalearn.credentials import redact_url

Keys = tuple[str, ...]
"""The place of one setting, like `("train", "lr")`."""

_UNSET, _NO_STAGE = object(), object()


@dataclass(frozen=True)
class Choice:
    """A row, or one value of an axis."""

    label: str
    settings: Document


@dataclass(frozen=True)
class Axis:
    """Choices that a grid compares. Its rows are one too."""

    name: str
    choices: Sequence[Choice]
    base: Document
    """The settings that each choice is laid over."""
    is_named: bool
    """Whether its labels are names that the user gave, and not the values themselves."""

    def label(self, choice: Choice, before: Document, after: Document) -> tuple[str | None, str]:
        """Label a cell whose settings were `before`, and are `after` the overrides.

        Returns the label, which is None where the axis no longer applies, and a remark to add.
        """
        places = self._contrasts if self.is_named else list(_places(choice.settings))
        changed = [keys for keys in places if not _same(_at(before, keys), _at(after, keys))]
        if not changed:
            return choice.label, ""
        if not self.is_named:
            if self.name == "shot":
                places = [keys for keys in places if _at(after, keys) is not _NO_STAGE]
                if places and not set(places) & set(changed):
                    return choice.label, ""  # one stage was removed, and the other still takes it
                # A supervised stage makes no use of the axis's value.
                places = [one for one in places if one in changed or _is_episodic(after, one[0])]
            values = [_at(after, keys) for keys in places]
            if all(value in (_UNSET, _NO_STAGE) for value in values):
                is_removed = self.name in ("method", *STAGE_SECTIONS) and _NO_STAGE in values
                return "none" if is_removed else None, ""
            if len(values) == 1 or (self.name == "shot" and values[0] == values[1]):
                return self._label_of(places[0], values[0]), ""
        names = (".".join(keys) for keys in changed if keys[:1] not in changed or len(keys) == 1)
        return choice.label, f" ({', '.join(names)} overridden)"

    @cached_property
    def _contrasts(self) -> list[Keys]:
        """The settings that tell the choices apart. A lone choice differs from the base."""
        documents = [merge(self.base, choice.settings) for choice in self.choices]
        if len(documents) == 1:
            documents.append(self.base)

        def differs(keys: Keys) -> bool:
            values = [found for one in documents if (found := _at(one, keys)) is not _NO_STAGE]
            return not all(_same(value, values[0]) for value in values)

        places = (keys for choice in self.choices for keys in _places(choice.settings))
        return list(filter(differs, dict.fromkeys(places)))

    def _label_of(self, keys: Keys, value: Any) -> str:
        for choice in self.choices:  # as the file spells it, if it has that value
            if list(_places(choice.settings)) == [keys] and _at(choice.settings, keys) == value:
                return choice.label
        if self.name == "languages":
            names = value if isinstance(value, list) else str(value).split(",")
            return value_label([str(name).strip().removeprefix("nli-") for name in names])
        return value_label(value)


def value_label(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}:{value_label(item)}" for key, item in value.items())
    if isinstance(value, list):
        return "+".join(map(value_label, value))
    if "://" in str(value):
        return redact_url(str(value))
    return "none" if value is None else str(value)


def _places(value: Any, keys: Keys = ()) -> Iterator[Keys]:
    """The place of each single setting in a document."""
    if keys == ("train",) and isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _places(item, (*keys, str(key)))
    elif keys:
        yield keys


def _at(document: Document, keys: Keys) -> Any:
    """A setting's value. In a list of stages, `train.lr` is the last one's."""
    value: Any = document
    if keys[0] in STAGE_SECTIONS:
        value, keys = document.get(keys[0]), keys[1:]
        if value is None:
            return _NO_STAGE if keys else None
        if isinstance(value, list):
            stages = {str(number): stage for number, stage in enumerate(value)}
            value = stages if not value or (keys and keys[0].isdecimal()) else value[-1]
    for key in keys:
        if not isinstance(value, dict) or key not in value:
            return _UNSET
        value = value[key]
    return value


def _same(first: Any, second: Any) -> bool:
    """Two sections count as the same, because their settings are compared one by one."""
    return first == second or (isinstance(first, dict) and isinstance(second, dict))


def _is_episodic(document: Document, stage: str) -> bool:
    return _at(document, (stage, "method")) not in (_UNSET, "supervised")
