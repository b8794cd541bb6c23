"""`metalearn merge`."""

from pathlib import Path
from typing import Annotated

import typer

from metalearn.cli.common import Json, emit
lazy from metalearn.model import merge as merging


def merge(
    model: Annotated[str, typer.Argument(help="The folder of a LoRA stage, or of its model.")],
    output: Annotated[Path, typer.Argument(help="A new folder.")],
    as_json: Json = False,
) -> None:
    """Merge a LoRA adapter into its base, as a whole model that transformers loads."""
    folder = merging.merge(model, output)
    emit({"dir": str(folder)}, f"Wrote {folder}", as_json)
