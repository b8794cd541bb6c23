"""`metalearn report`."""

from typing import Annotated

import typer

from metalearn.cli.common import Cluster, Json, emit, titled
lazy from metalearn import api
lazy from metalearn.config.overrides import parse_overrides
lazy from metalearn.paths import exists
lazy from metalearn.report.page import write_report


def report(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[GRID]... [out=FOLDER]",
            help="Grids' files, names or folders. The default is the latest.",
        ),
    ] = None,
    cluster: Cluster = None,
    rows: Annotated[
        int,
        typer.Option(min=0, help="Examples to analyse each method's best model on; 0 for none."),
    ] = 300,
    as_json: Json = False,
) -> None:
    """Write the report of a grid, or of several side by side: HTML, Markdown, LaTeX and CSV."""
    names = [word for word in arguments or [] if "=" not in word]
    overrides = parse_overrides(word for word in arguments or [] if "=" in word)
    grids = [api.find_launched(name, overrides, cluster) for name in names]
    grids = grids or [api.find_launched(None, overrides, cluster)]
    written = write_report(grids, rows)
    parts = [*map(titled, written.scores), "\n".join(written.summary)]
    if best := written.files.get("best"):
        use = "for `metalearn predict`" if exists(best / "model") else "whose model was not kept"
        parts.append(f"Best stage, {use}: {best}")
    parts.append(f"Report: {written.files['html']}")
    files = {kind: str(path) for kind, path in written.files.items()}
    emit({"summary": written.summary, **files}, "\n\n".join(parts), as_json)
