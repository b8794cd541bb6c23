"""Finding a stage of format 1 by what would be its name today."""

from pathlib import Path
from typing import Any

from metalearn.evaluation.records import Evaluation
from metalearn.files import digest
from metalearn.paths import exists, matching
from metalearn.records import StoredRecord
from metalearn.runs.folders import StageFolder
from metalearn.tasks.prepared import TaskData
from metalearn.training.stage import Stage

INDEX = ".earlier-names"


class EarlierStage(StoredRecord):
    """A stage of format 1. Several that were scored on different tasks may now be one stage."""

    FORMAT = 1

    name: str
    target: str | None
    exported_kind: str
    passage_tests: list[str]
    """The digests of the test sets whose passages were held out of its training."""
    evaluations: dict[str, Evaluation]


def index_folder(out: Path, identity: dict[str, Any]) -> Path:
    """Return the folder that lists the format 1 stages with this identity.

    The key leaves out the held-out rows, because finding them needs the cache.
    """
    return out / INDEX / digest(identity | {"held_out": {}})[:16]


def released_name(out: Path, stage: Stage, passage_tests: list[TaskData]) -> str | None:
    """The name of a folder in `out` that holds this very stage in format 1, if there is one."""
    found = []
    for earlier in map(EarlierStage.read, matching(index_folder(out, stage.identity), "[!.]*")):
        folder = StageFolder(out, earlier.name)
        same_kind = earlier.exported_kind == stage.exported.task.kind
        same_export = same_kind or earlier.target == stage.recipe.target
        is_there = folder.done or exists(folder.partial)
        if is_there and same_export and _holds_out_the_same(earlier, stage, passage_tests):
            scored = {one.task for one in earlier.evaluations.values()}
            wanted = set(stage.recipe.scored_on)
            found.append((scored == wanted, len(scored & wanted), folder.done, earlier.name))
    return max(found)[-1] if found else None


def _holds_out_the_same(earlier: EarlierStage, stage: Stage, tests: list[TaskData]) -> bool:
    theirs = [test for test in tests if test.splits["test"].digest in earlier.passage_tests]
    if {test.splits["test"].digest for test in theirs} != set(earlier.passage_tests):
        return False
    return all(
        task.without_passages_of(theirs).held_out == task.held_out for task in stage.data.values()
    )
