"""`metalearn score`."""

from pathlib import Path
from typing import Annotated

import typer

from metalearn.cli.common import Json, Overrides, emit, reading_settings
lazy from metalearn.formats import metrics_text
lazy from metalearn.tasks import scoring


def score(
    gold: Path,
    predictions: Path,
    overrides: Overrides = None,
    language: Annotated[str | None, typer.Option(help="Decides how answers are compared.")] = None,
    as_json: Json = False,
) -> None:
    """Score a file of predictions. For QA and DROP it may be a JSON map from id to answer."""
    scores = scoring.score(gold, predictions, **reading_settings(overrides, language))
    figures = {name: x for name, x in scores.items() if name not in ("missing", "skipped")}
    text = f"{metrics_text(figures)} on {scores['n']:,} rows"
    if scores["missing"]:
        text += f"; {scores['missing']:,} had no prediction, and count as wrong"
    if scores["skipped"]:
        text += f"; {scores['skipped']:,} were skipped"
    for name, one in scores.get("by_type", {}).items():
        text += f"\n  {name} (n={one['n']:,}): {metrics_text(one)}"
    emit(scores, text, as_json)
