"""Arguments and output that several commands share."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

lazy from metalearn.config.overrides import nested, parse_overrides
lazy from metalearn.formats import Table

TAKES_SETTINGS = {"ignore_unknown_options": True}

Config = Annotated[
    str, typer.Argument(metavar="CONFIG", help="An experiment file, or a built-in name.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME=VALUE]...", help="Settings to override, like train.shot=4."),
]
GridName = Annotated[
    str, typer.Argument(metavar="GRID", help="A grid or experiment file, or a built-in name.")
]
Cluster = Annotated[
    str | None, typer.Option(metavar="PROFILE", help="A site profile, to go through SLURM.")
]
Only = Annotated[
    list[str] | None,
    typer.Option(
        metavar="AXIS=LABEL", help="Only the cells with this label, or with != those without it."
    ),
]
Launched = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[GRID] [out=FOLDER]",
        help="A grid's file, name or folder. The default is the latest.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def name_and_settings(arguments: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """Split `[NAME] [NAME=VALUE]...`."""
    arguments = arguments or []
    named = bool(arguments) and "=" not in arguments[0]
    return arguments[0] if named else None, parse_overrides(arguments[named:])


def reading_settings(overrides: list[str] | None, language: str | None) -> dict[str, Any]:
    """A task's settings for reading a file, as a command was given them."""
    reading = nested(parse_overrides(overrides or []))
    return reading | {"language": language} if language else reading


def emit(result: dict[str, Any], text: str, as_json: bool) -> None:
    if os.environ.get("RANK", "0") == "0":  # torchrun runs the command once for each rank
        print(json.dumps(result) if as_json else text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )


def titled(one: Table) -> str:
    return "\n".join([one.title, table(one.header, one.rows), one.note]).rstrip()
