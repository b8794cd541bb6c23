"""Settings given by dotted name, and how they combine with a file's."""

from collections.abc import Iterable, Mapping
from typing import Any

from metalearn.config.documents import Document
from metalearn.config.yaml_text import parse_value
from metalearn.errors import UserError

_LENGTHS = ("steps", "epochs")


def parse_overrides(arguments: Iterable[str]) -> Document:
    """Read `train.shot=4` and `--train.shot=4`."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.removeprefix("--").partition("=")
        if not key or not equals:
            raise UserError(
                f"cannot read '{argument}': a setting is written as name=value, like train.shot=4"
            )
        overrides[key] = parse_value(key, text)
    return overrides


def nested(settings: Mapping[str, Any]) -> Document:
    """Turn `{"train.shot": 4}` into `{"train": {"shot": 4}}`."""
    document: Document = {}
    for name, value in settings.items():
        first, *rest = str(name).split(".")
        for key in reversed(rest):
            value = {key: value}
        document = merge(document, {first: value}, lengths_displace=False)
    return document


def merge(base: Document, changes: Document, lengths_displace: bool = True) -> Document:
    """Return `base` updated with `changes`, section by section.

    With `lengths_displace`, a new `steps` removes an earlier `epochs`, and the reverse.
    """
    merged = dict(base)
    if lengths_displace and any(changes.get(unit) is not None for unit in _LENGTHS):
        merged = {key: value for key, value in base.items() if key not in _LENGTHS}
    for key, value in changes.items():
        earlier = merged.get(key)
        if isinstance(value, dict) and isinstance(earlier, dict):
            merged[key] = merge(earlier, value, lengths_displace)
        elif isinstance(value, dict) and isinstance(earlier, list) and key == "train":
            merged[key] = _merge_into_chain(earlier, value)
        else:
            merged[key] = value
    return merged


def _merge_into_chain(stages: list[Any], changes: Document) -> list[Any]:
    """`train.0.lr` changes the first stage of a list, and `train.lr` the last."""
    numbered = {int(key): value for key, value in changes.items() if str(key).isdecimal()}
    for_last = {key: value for key, value in changes.items() if not str(key).isdecimal()}
    stages = list(stages)
    for number, settings in [(len(stages) - 1, for_last), *numbered.items()]:
        if not 0 <= number < len(stages):
            raise UserError(
                f"there is no train.{number}: `train` lists {len(stages)} stage(s), from 0"
            )
        if not isinstance(settings, dict) or not isinstance(stages[number], dict):
            raise UserError(f"train.{number} must be a stage's settings")
        stages[number] = merge(stages[number], settings)
    return stages
