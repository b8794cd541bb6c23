"""Upgrading a grid's record from format 1."""

import os
from pathlib import Path
from typing import Any

from metalearn.paths import matching
from metalearn.runs.manifest import CellRecord, Manifest
from metalearn.runs.migration.names import INDEX, EarlierStage


def migrate_grid(path: Path, record: dict[str, Any]) -> None:
    """Rewrite a grid's record. Stages that never started get evaluations at the next launch."""
    out, launched = path.parents[2], path.stat()
    earlier = map(EarlierStage.read, matching(out / INDEX, "*/[!.]*"))
    by_stage = {one.name: one.evaluations for one in earlier if one.name in record["parents"]}
    cells = []
    for cell in record["cells"]:
        facts = cell["facts"] | {"task_source": "DReCa" if cell["facts"].get("dreca") else None}
        evaluations = next(
            (list(by_stage[name]) for name in cell["stages"] if name in by_stage), []
        )
        changes = {"models": cell["stages"], "evaluations": evaluations, "facts": facts}
        cells.append(CellRecord.model_validate(cell | changes))
    added = {
        "out": out,
        "name": path.parent.name,
        "cells": cells,
        "evaluations": {name: one for found in by_stage.values() for name, one in found.items()},
        "wanted": {stage: list(found) for stage, found in by_stage.items()},
    }
    Manifest.model_validate(record | added).save()
    os.utime(path, ns=(launched.st_atime_ns, launched.st_mtime_ns))  # grids are ordered by mtime
