"""Arguments and output that several commands share."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

TAKES_SETTINGS = {"ignore_unknown_options": True}

Config = Annotated[str, typer.Argument(metavar="CONFIG", help="An experiment file, or a built-in name.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[NAME=VALUE]...", help="Settings to override, like train.shot=4."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def emit(result: dict[str, Any], text: str, as_json: bool) -> None:
    if os.environ.get("RANK", "0") == "0":  # torchrun runs the command once for each rank
        print(json.dumps(result) if as_json else text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
