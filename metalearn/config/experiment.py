"""From an experiment file and overrides to settings with absolute paths."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from metalearn.config.catalogue import Catalogue, SourcesFile
from metalearn.config.documents import (
    EXPERIMENTS,
    SOURCES,
    Document,
    locate,
    read_document,
    validate,
)
from metalearn.config.overrides import merge, nested
from metalearn.config.settings import Experiment
from metalearn.config.stages import STAGE_SECTIONS
from metalearn.config.tasks import SPLITS
from metalearn.errors import UserError
from metalearn.paths import is_dir, is_file


def load_experiment(
    config: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    site: Document | None = None,
) -> Experiment:
    """Load an experiment. `site` overrides the file, and `overrides` overrides both."""
    if isinstance(config, Mapping):
        document, origin = resolve(config, Path.cwd()), "settings"
    else:
        document, origin = read_experiment(config), str(config)
    if document.keys() & {"axes", "rows"}:
        raise UserError(f"{origin} is a grid. Run it with `metalearn grid`")
    document = merge(document, site or {})
    document = merge(document, resolve(overrides or {}, Path.cwd()))
    return validate(Experiment, document, origin)


def read_experiment(
    name: str | Path, beside: Path = Path(), seen: tuple[Path, ...] = ()
) -> Document:
    path = locate(name, EXPERIMENTS, beside=beside).resolve()
    if path in seen:
        raise UserError(f"{path} extends itself")
    return resolve(read_document(path), path.parent, (*seen, path))


def resolve(settings: Mapping[str, Any], folder: Path, seen: tuple[Path, ...] = ()) -> Document:
    """Nest dotted names, make paths absolute from `folder`, and follow `extends`."""
    document = nested(settings)
    for key in ("out", "cache", "data_dir"):
        if isinstance(document.get(key), str):
            document[key] = _absolute(document[key], folder)
    # These two are paths if such a path exists, and otherwise hub or built-in names.
    for key, is_there in (("model", is_dir), ("sources", is_file)):
        if isinstance(document.get(key), str | Path):
            path = _absolute(document[key], folder)
            document[key] = path if is_there(Path(path)) else str(document[key])
    for section in STAGE_SECTIONS:
        if section in document:
            document[section] = _anchor_models(document[section], folder)
    if isinstance(document.get("tasks"), dict):
        document["tasks"] = {
            name: _anchor_task(task, folder) for name, task in document["tasks"].items()
        }
    parent = document.pop("extends", None)
    return merge(read_experiment(str(parent), folder, seen), document) if parent else document


def known_tasks(experiment: Experiment) -> Catalogue:
    path = locate(experiment.sources, SOURCES)
    sources = _read_sources(path, path.stat().st_mtime_ns)
    return Catalogue(sources, experiment.tasks, experiment.kinds)


@functools.cache
def _read_sources(path: Path, _modified: int) -> SourcesFile:
    return SourcesFile(_sources_document(path), str(path))


def _sources_document(path: Path) -> Document:
    document = {name: _anchor_task(task, path.parent) for name, task in read_document(path).items()}
    if "extends" not in document:
        return document
    parent = locate(str(document.pop("extends")), SOURCES, beside=path.parent)
    if parent.resolve() == path.resolve():
        raise UserError(f"{path} extends itself")
    return merge(_sources_document(parent), document)


def _absolute(path: str | Path, folder: Path) -> str:
    try:
        return str(folder.absolute() / Path(path).expanduser())
    except RuntimeError:
        raise UserError(f"{path} is in no user's home. If it is a name, write ./{path}") from None


def _anchor_models(settings: Any, folder: Path) -> Any:
    """In a stage's settings, a `model` or `teacher` is a folder if one of that name is there."""
    if isinstance(settings, list):
        return [_anchor_models(item, folder) for item in settings]
    if not isinstance(settings, dict):
        return settings
    anchored = {key: _anchor_models(value, folder) for key, value in settings.items()}
    for key in ("model", "teacher"):
        if isinstance(name := anchored.get(key), str) and is_dir(Path(_absolute(name, folder))):
            anchored[key] = _absolute(name, folder)
    return anchored


def _anchor_task(task: Any, folder: Path) -> Any:
    if not isinstance(task, dict):
        return task
    return task | {split: _anchor_source(task[split], folder) for split in SPLITS if split in task}


def _anchor_source(source: Any, folder: Path) -> Any:
    if isinstance(source, list):
        return [_anchor_source(item, folder) for item in source]
    if isinstance(source, dict):
        paths = source.keys() & {"path", "label_file"}
        return source | {key: _anchor_source(source[key], folder) for key in paths}
    if isinstance(source, str | Path) and "://" not in str(source):
        return _absolute(source, folder)
    return source
