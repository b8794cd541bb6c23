"""Using a trained model."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from metalearn.cli.common import Json, Overrides, emit
from metalearn.cli.run import describe_metrics
lazy from metalearn.config.documents import validate
lazy from metalearn.config.overrides import nested, parse_overrides
lazy from metalearn.config.settings import Experiment
lazy from metalearn.evaluation.predictor import Predictor
lazy from metalearn.files import publishing, refuse_to_overwrite
lazy from metalearn.tasks import scoring


def predict(
    model: Annotated[
        str, typer.Argument(help="A stage's folder, a model's folder, or a hub name.")
    ],
    file: Path,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write here, and not to stdout.")
    ] = None,
    support: Annotated[
        Path | None, typer.Option(help="Labelled pairs, to classify by their prototypes.")
    ] = None,
    abstain: Annotated[
        bool, typer.Option("--abstain", help="Let a QA model give an empty answer.")
    ] = False,
    language: Annotated[
        str | None, typer.Option(help="Decides how a DROP model reads numbers.")
    ] = None,
) -> None:
    """Label a file's pairs, or answer its questions, as JSON Lines.

    It takes a task's settings for reading (columns, labels, quoting, passages), and precision.
    """
    reading = nested(parse_overrides(overrides or [])) | (
        {"language": language} if language else {}
    )
    precision = validate(
        Experiment, {"precision": reading.pop("precision", "auto")}, "predict"
    ).precision
    for path in filter(None, (file, support)):
        refuse_to_overwrite(path, output)
    predictor = Predictor(model, precision)
    if support:
        predictor = predictor.with_support(support, **reading)
    with ExitStack() as stack:
        stream = sys.stdout
        if output:
            stream = stack.enter_context(
                stack.enter_context(publishing(output)).open("w", encoding="utf-8")
            )
        for record in predictor.predict(file, abstain, **reading):
            print(json.dumps(record, ensure_ascii=False), file=stream)


def score(
    gold: Path,
    predictions: Path,
    overrides: Overrides = None,
    language: Annotated[str | None, typer.Option(help="Decides how answers are compared.")] = None,
    as_json: Json = False,
) -> None:
    """Score a file of predictions. For QA and DROP it may be the usual JSON map from id to answer."""
    reading = nested(parse_overrides(overrides or [])) | (
        {"language": language} if language else {}
    )
    scores = scoring.score(gold, predictions, **reading)
    counts = {name: scores[name] for name in ("missing", "skipped")}
    figures = {name: value for name, value in scores.items() if name not in counts}
    text = f"{describe_metrics(figures)} on {scores['n']:,} rows"
    text += f"; {counts['missing']:,} had no prediction, and count as wrong" * bool(
        counts["missing"]
    )
    text += f"; {counts['skipped']:,} were skipped" * bool(counts["skipped"])
    by_type = [
        f"  {name} (n={one['n']:,}): {describe_metrics(one)}"
        for name, one in scores.get("by_type", {}).items()
    ]
    emit(scores, "\n".join([text, *by_type]), as_json)
