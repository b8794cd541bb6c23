"""Looking at what a grid or a stage has found."""

from pathlib import Path
from typing import Annotated

import typer

from metalearn.cli.common import Cluster, Json, emit, table
from metalearn.cli.follow import Launched, find_launched
from metalearn.errors import UserError
lazy from metalearn.files import digest, publishing
lazy from metalearn.report.analysis import analyse
lazy from metalearn.report.figures import analysis_figures
lazy from metalearn.report.illustrations import cluster_table
lazy from metalearn.report.page import write_report
lazy from metalearn.runs.folders import StageFolder

Stages = Annotated[
    list[str],
    typer.Argument(metavar="STAGE...", help="Folders of stages, or their names in ./runs."),
]


def report(
    arguments: Launched = None,
    cluster: Cluster = None,
    rows: Annotated[
        int,
        typer.Option(min=0, help="Examples to analyse each method's best model on; 0 for none."),
    ] = 300,
    as_json: Json = False,
) -> None:
    """Write a grid's report: an HTML page, and its tables as Markdown, LaTeX and CSV."""
    written = write_report(find_launched(arguments, cluster), rows)
    tables = [f"{one.title}\n{table(one.header, one.rows)}" for one in written.scores]
    best = (
        [f"Best stage, for `metalearn predict`: {written.files['best']}"]
        if "best" in written.files
        else []
    )
    text = "\n\n".join(
        [
            *tables,
            written.scores[0].note,
            "\n".join(written.summary),
            *best,
            f"Report: {written.files['html']}",
        ]
    )
    emit(
        {"summary": written.summary, **{kind: str(path) for kind, path in written.files.items()}},
        text,
        as_json,
    )


def analyze(
    stages: Stages,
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
    output, figures = output or folders[0].out / "analysis" / digest([list(analyses), rows])[:8], {}
    for name, png in analysis_figures(analyses).items():
        figures[name] = str(output / f"{name}.png")
        with publishing(output / f"{name}.png") as scratch:
            scratch.write_bytes(png)
    lines = [
        (
            name,
            "no auxiliary task" if one["hausdorff"] is None else f"{one['hausdorff']:.3f}",
            " ".join(f"{layer:.2f}" for layer in one["cca"])
            if one["cca"]
            else "its starting model is gone",
        )
        for name, one in analyses.items()
    ]
    measured = [
        {"name": name} | {key: one[key] for key in ("hausdorff", "cca", "confusion")}
        for name, one in analyses.items()
    ]
    text = f"{table(['stage', 'Hausdorff', 'CCA by layer'], lines)}\n\nFigures: {' '.join(figures.values())}"
    emit({"stages": measured, "figures": figures}, text, as_json)


def clusters(
    stage: Annotated[str, typer.Argument(help="A stage's folder, or its name in ./runs.")],
) -> None:
    """Show the size and typical pairs of each of a stage's DReCa clusters."""
    found = cluster_table(StageFolder.find(stage))
    if found is None:
        raise UserError(f"{stage} did not use DReCa")
    for label, number, size, premise, hypothesis in found.rows:
        print(
            f"\n{label}, cluster {number}: {size} pairs\n" * bool(label)
            + f"  {premise}\n    => {hypothesis}"
        )
    print(f"\n{found.note}")
