"""`metalearn analyze`."""

from pathlib import Path
from typing import Annotated

import typer

from metalearn.cli.common import Json, emit, table
lazy from metalearn.files import digest, writing_output
lazy from metalearn.report.analysis import analyse
lazy from metalearn.report.figures import analysis_figures
lazy from metalearn.runs.folders import StageFolder


def analyze(
    stages: Annotated[
        list[str],
        typer.Argument(metavar="STAGE...", help="Folders of stages, or their names in ./runs."),
    ],
    rows: Annotated[
        int, typer.Option(min=10, help="Examples of the target, and of the auxiliary tasks.")
    ] = 1000,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The default is analysis/ beside the stages."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Draw PCA, the Hausdorff distance, CCA by layer and confusion matrices for finished stages."""
    folders = [StageFolder.find(stage) for stage in stages]
    analyses = {folder.name: analyse(folder, rows) for folder in folders}
    output = output or folders[0].out / "analysis" / digest([list(analyses), rows])[:8]
    figures = {}
    for name, png in analysis_figures(analyses).items():
        figures[name] = str(output / f"{name}.png")
        with writing_output(output / f"{name}.png") as scratch:
            scratch.write_bytes(png)
    lines = [
        (
            name,
            "no auxiliary task" if one.hausdorff is None else f"{one.hausdorff:.3f}",
            " ".join(f"{x:.2f}" for x in one.cca) if one.cca else "its starting model is gone",
        )
        for name, one in analyses.items()
    ]
    measured = [
        {"name": name, **one.model_dump(include={"hausdorff", "cca", "confusion"})}
        for name, one in analyses.items()
    ]
    text = table(["stage", "Hausdorff", "CCA by layer"], lines)
    emit(
        {"stages": measured, "figures": figures},
        f"{text}\n\nFigures: {' '.join(figures.values())}",
        as_json,
    )
