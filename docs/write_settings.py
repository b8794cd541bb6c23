"""Writes settings.md from the typed settings, so that the page cannot fall behind the code."""

import json
from pathlib import Path

from pydantic import BaseModel

from metalearn.config.grid_settings import GridSettings, Row
from metalearn.config.profile import Profile
from metalearn.config.settings import Evaluate, Experiment, Lora, Source, StageSettings, Task
from metalearn.methods import METHODS, method_class
from metalearn.methods.dreca import DrecaSettings
from metalearn.methods.episodic import EpisodicSettings

PAGE = Path(__file__).with_name("settings.md")
INTRODUCTION = (
    "# Settings\n\n"
    "Written by `make docs`. Files are YAML 1.2, and their paths are relative to themselves. "
    "A file may start from another\n"
    "with `extends: FILE_OR_NAME`. On the command line, any setting is overridden as "
    "`train.shot=4` or `--train.shot=4`,\n"
    "and `finetune=null` removes a stage. "
    "A value is taken as typed, unless it is a `[list]`, a `{map}` or quoted.\n"
    "An unknown setting is an error; "
    "one that belongs to another method is ignored.\n"
)


def rows(model, prefix="", inherited=None):
    for name, field in model.model_fields.items():
        if (
            inherited
            and name in inherited.model_fields
            and field.default == inherited.model_fields[name].default
            and field.description == inherited.model_fields[name].description
        ):
            continue
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from rows(field.annotation, f"{prefix}{name}.")
            continue
        shown = not (
            field.is_required() or field.default_factory or field.default in (None, [], {})
        )
        default = json.dumps(field.default, default=str).strip('"') if shown else ""
        yield f"| `{prefix}{name}` | {default} | {' '.join(field.description.split())} |"


def shared(method):
    """The settings that an earlier section has described."""
    return EpisodicSettings if issubclass(method, EpisodicSettings) else StageSettings


def page():
    methods = {name: method_class(name).Settings for name in METHODS}
    sections = {
        "Experiment": rows(Experiment),
        "Task": rows(Task),
        "Source": rows(Source, inherited=Task),
        "Stage: `train` and `finetune`": rows(StageSettings),
        "LoRA": rows(Lora, "lora."),
        "`evaluate`": rows(Evaluate),
        "Every episodic method": rows(EpisodicSettings, inherited=StageSettings),
        "DReCa": rows(DrecaSettings, "dreca."),
        **{
            f"Method `{name}`": rows(method, inherited=shared(method))
            for name, method in methods.items()
        },
        "Grid": rows(GridSettings),
        "Grid row": rows(Row),
        "Site profile": rows(Profile),
    }
    header = ["", "| Setting | Default | Meaning |", "|---|---|---|"]
    return INTRODUCTION + "".join(
        "\n".join([f"\n## {title}", *header, *lines, ""]) for title, lines in sections.items()
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
