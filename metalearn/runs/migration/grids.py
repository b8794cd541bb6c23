"""Upgrading a grid's record from format 1."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metalearn.credentials import redact
from metalearn.files import read_versioned
from metalearn.paths import exists, matching
from metalearn.runs.inputs import FileInput, Input, by_key
from metalearn.runs.manifest import CellRecord, Manifest
from metalearn.runs.migration.names import INDEX, EarlierStage


def migrate_grid(path: Path, record: dict[str, Any]) -> None:
    """Rewrite a grid's record. Stages that never started get evaluations at the next launch."""
    out, launched = path.parents[2], path.stat()
    earlier = map(EarlierStage.read, matching(out / INDEX, "*/[!.]*"))
    by_stage = {one.name: one.evaluations for one in earlier if one.name in record["parents"]}
    cells, inputs = [], dict[str, Input]()
    for cell in record["cells"]:
        facts = cell["facts"] | {"task_source": "DReCa" if cell["facts"].get("dreca") else None}
        evaluations = next(
            (list(by_stage[name]) for name in cell["stages"] if name in by_stage), []
        )
        own = by_key(one for name in cell["stages"] for one in _files(out, name, record["parents"]))
        inputs |= own
        changes = {"models": cell["stages"], "evaluations": evaluations, "facts": facts}
        changes |= {
            "inputs": list(own),
            "labels": {axis: redact(label) for axis, label in cell["labels"].items()},
            "baseline": cell.get("baseline") and redact(cell["baseline"]),
        }
        cells.append(CellRecord.model_validate(cell | changes))
    added = {
        "out": out,
        "name": path.parent.name,
        "cells": cells,
        "inputs": inputs,
        "evaluations": {name: one for found in by_stage.values() for name, one in found.items()},
        "wanted": {stage: list(found) for stage, found in by_stage.items()},
    }
    Manifest.model_validate(record | added).save()
    os.utime(path, ns=(launched.st_atime_ns, launched.st_mtime_ns))  # grids are ordered by mtime


def _files(out: Path, stage: str | None, parents: dict[str, str | None]) -> Iterator[FileInput]:
    """The data files of a stage and of those before it, as far as they have finished."""
    while stage:
        if exists(path := out / stage / "provenance.json"):
            for splits in read_versioned(path, 1)["files"].values():
                for file in itertools.chain(*splits.values()):
                    yield FileInput(name=file["source"], path=file["path"], sha256=file["sha256"])
        stage = parents[stage]
