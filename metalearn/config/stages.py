"""An experiment's `train` and `finetune` sections, as one chain of stages."""

from dataclasses import dataclass
from typing import Any

from metalearn.config.settings import Experiment
from metalearn.errors import UserError

STAGE_SECTIONS = ("train", "finetune")
# A few passes over a few rows are only a few steps, in which a model learns next to nothing.
_MIN_STEPS = 100


@dataclass(frozen=True)
class StageSection:
    """One stage as it is written, with the defaults of its section filled in."""

    label: str
    """The section's name, which the stage's name begins with."""
    place: str
    """Where it stands, for messages: like `train` or `train.1`."""
    settings: dict[str, Any]
    for_target: bool
    """Whether it is the stage that adapts the model to the target."""


def stage_sections(experiment: Experiment, origin: str) -> list[StageSection]:
    """The stages in order. Each starts from the one before."""
    train, sections = experiment.train, []
    for number, given in enumerate([train] if isinstance(train, dict) else train or []):
        place = "train" if isinstance(train, dict) else f"train.{number}"
        if not given.get("tasks"):
            raise UserError(
                f"{origin}: the {place} stage has nothing to train on. Set {place}.tasks"
            )
        sections.append(StageSection("train", place, _with_defaults(given, epochs=2), False))
    if experiment.finetune is not None:
        given = {"tasks": [experiment.target] if experiment.target else []} | experiment.finetune
        if not given["tasks"]:
            raise UserError(f"{origin}: the finetune stage has nothing to train on. Set target")
        sections.append(StageSection("finetune", "finetune", _with_defaults(given, epochs=5), True))
    if not sections and not experiment.evaluate:
        raise UserError(f"{origin}: nothing to run. Give `train`, `finetune` or `evaluate`")
    return sections


def _with_defaults(given: dict[str, Any], epochs: float) -> dict[str, Any]:
    settings = {"method": "supervised"} | given
    if settings.get("steps") is None and settings.get("epochs") is None:
        return {"min_steps": _MIN_STEPS} | settings | {"epochs": epochs}
    return settings
