"""`metalearn predict`."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from metalearn.cli.common import Overrides, reading_settings
lazy from metalearn.config.documents import validate
lazy from metalearn.config.settings import ModelSettings
lazy from metalearn.evaluation.predictor import Predictor
lazy from metalearn.files import refuse_to_overwrite, writing_output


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
        Path | None, typer.Option(help="Labelled rows, to classify by their prototypes.")
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(help="The training task whose head to use, in a model with several."),
    ] = None,
    abstain: Annotated[
        bool, typer.Option("--abstain", help="Let a QA model give an empty answer.")
    ] = False,
    language: Annotated[
        str | None, typer.Option(help="Decides how a DROP model reads numbers.")
    ] = None,
) -> None:
    """Label a file's texts, or answer its questions, as JSON Lines.

    It takes a task's settings for reading (columns, labels, quoting, sheet, passages), and
    precision.
    """
    reading = reading_settings(overrides, language)
    precision = validate(
        ModelSettings, {"precision": reading.pop("precision", "auto")}, "predict"
    ).precision
    for path in filter(None, (file, support)):
        refuse_to_overwrite(path, output)
    predictor = Predictor(model, precision, task)
    if support:
        predictor = predictor.with_support(support, **reading)
    with ExitStack() as stack:
        stream = sys.stdout
        if output:
            scratch = stack.enter_context(writing_output(output))
            stream = stack.enter_context(scratch.open("w", encoding="utf-8"))
        for record in predictor.predict(file, abstain, **reading):
            print(json.dumps(record, ensure_ascii=False), file=stream)
