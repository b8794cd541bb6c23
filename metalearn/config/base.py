"""The base of every section of settings, and the value types that several of them share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    if isinstance(value, list):  # YAML reads a name like 1 as a number
        return [str(name) if type(name) is int else name for name in value]
    return value


def one_or_many(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def on_or_off(value: Any) -> Any:
    """For an optional section: true gives its defaults, and false leaves it out."""
    if isinstance(value, bool):
        return {} if value else None
    return value


Names = Annotated[list[str], BeforeValidator(split_commas)]


class Settings(BaseModel):
    """A section of settings. An unknown name in it is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        validate_default=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )
