"""Choosing a grid's best cell and model. The report and `keep_models` both go by this choice."""

import statistics
from collections.abc import Sequence

from metalearn.paths import exists
from metalearn.runs.folders import StageFolder
from metalearn.runs.results import CellResult, ModelResults


def best_cells(results: Sequence[CellResult]) -> list[CellResult]:
    """The best cell for each target. Of equals, it is the first."""
    targets = dict.fromkeys(result.cell.facts.target for result in results)
    best = (
        best_cell([one for one in results if one.cell.facts.target == target]) for target in targets
    )
    return list(filter(None, best))


def best_cell(results: Sequence[CellResult]) -> CellResult | None:
    """The cell with the best mean on dev. Test scores have no say.

    Where the target has no dev set, nothing measures what training on it gains. Cells that do so
    then come before the others, and each goes by the last dev score of its chain of stages.
    """
    if measured := [one for one in results if is_measured(one)]:
        return max(measured, key=lambda one: one.dev.mean if one.dev else 0)
    ranks = []
    for one in (one for one in results if one.models):
        scores = [score for model in one.models if (score := _last_dev_score(model)) is not None]
        facts = one.cell.facts
        trains_on_target = (not facts.zero_shot, facts.finetune != "none") if facts.target else ()
        mean = statistics.fmean(scores) if scores else -1
        ranks.append((one, (trains_on_target, mean)))
    if all(mean < 0 for _, (_, mean) in ranks):
        return None
    return max(ranks, key=lambda ranked: ranked[1])[0]


def is_measured(result: CellResult) -> bool:
    """Whether the cell has a score on its target's own dev set."""
    return bool(result.cell.facts.target and result.dev and not result.dev_borrowed_from)


def best_stage(result: CellResult) -> StageFolder | None:
    """Of a cell's seeds, the best on dev. One that still has its model comes before the others."""

    def rank(model: ModelResults) -> tuple[bool, float]:
        on_target = model.on_task(result.cell.facts.target)
        score = on_target.figure("dev") if on_target else None
        if score is None:
            score = _last_dev_score(model)
        return exists(model.stage_folder.model), -1 if score is None else score

    trained = [model for model in result.models if model.stage]
    return max(trained, key=rank).stage_folder if trained else None


def _last_dev_score(model: ModelResults) -> float | None:
    """The dev score of the model's stage or, if that has none, of the nearest one before it."""
    chain = model.stage_folder.chain() if model.stage else []
    scores = (folder.result().dev_score for folder in chain)
    return next((score for score in scores if score is not None), None)
