"""Finding and reading YAML documents, and checking them against typed settings."""

import io
import typing
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML

from metalearn.config.yaml_text import parse_yaml
from metalearn.errors import UserError, suggestion
from metalearn.paths import is_dir, is_file, matching

Document = dict[str, Any]

PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds the built-in files inside the package; a checkout holds them beside it.
BUILT_IN_ROOT = PACKAGE if is_dir(PACKAGE / "configs") else PACKAGE.parent
EXPERIMENTS = BUILT_IN_ROOT / "configs" / "experiments"
SOURCES = BUILT_IN_ROOT / "configs" / "sources"
GRIDS = BUILT_IN_ROOT / "configs" / "grids"
SWEEPS = BUILT_IN_ROOT / "configs" / "sweeps"
PROFILES = BUILT_IN_ROOT / "slurm"


def locate(name: str | Path, *built_ins: Path, beside: Path = Path()) -> Path:
    """The file that `name` stands for: a path from `beside`, or else a built-in one."""
    for path in (
        beside / Path(name).expanduser(),
        *(folder / f"{name}.yaml" for folder in built_ins),
    ):
        if is_file(path):
            return path.absolute()
    known = {path.stem for folder in built_ins for path in matching(folder, "*.yaml")}
    raise UserError(
        f"'{name}' is neither a file nor a built-in name; {suggestion(str(name), known)}"
    )


def read_document(path: Path) -> Document:
    document = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected settings, as `name: value` lines")
    return document


def to_yaml(value: Any) -> str:
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = False
    writer.dump(value, text)
    return text.getvalue()


def validate[Model: BaseModel](
    model: type[Model], document: Any, origin: str, under: str | None = None
) -> Model:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = "; ".join(_explain(model, problem, under) for problem in error.errors())
        raise UserError(f"{origin}: {problems}") from None


def _explain(model: type[BaseModel], problem: ErrorDetails, under: str | None) -> str:
    keys = [str(key) for key in problem["loc"]]
    setting = ".".join([under, *keys] if under else keys)
    if problem["type"] == "extra_forbidden":
        known = _section(model, keys[:-1]).model_fields
        return f"unknown setting '{setting}', {suggestion(keys[-1], known)}"
    if problem["type"] == "missing":
        return f"{setting} is missing"
    if problem["type"] == "value_error":
        return f"{setting or 'settings'}: {problem['ctx']['error']}"
    return f"{setting}={problem['input']!r}: {problem['msg']}"


def _section(model: type[BaseModel], keys: list[str]) -> type[BaseModel]:
    """Return the settings class that `keys` lead to, skipping list indices and names in a map."""
    for key in keys:
        if key in model.model_fields:
            annotation = model.model_fields[key].annotation
            for candidate in (annotation, *typing.get_args(annotation)):
                if isinstance(candidate, type) and issubclass(candidate, BaseModel):
                    model = candidate
    return model
