"""`metalearn run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from metalearn.cli.common import Cluster, Config, Json, Overrides, emit, table
lazy from metalearn import api
lazy from metalearn.config.overrides import parse_overrides
lazy from metalearn.formats import metrics_text
lazy from metalearn.runs.results import Spread


def run(
    config: Config,
    overrides: Overrides = None,
    cluster: Cluster = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="With --cluster, return only when the jobs have ended.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run one experiment, reusing finished stages and evaluations and resuming a stopped run."""
    result = api.run(config, parse_overrides(overrides or []), cluster, wait)
    emit(result, describe_run(result), as_json)


def describe_run(result: dict[str, Any]) -> str:
    stages, evaluations = result["stages"], result["evaluations"]
    waiting = [
        f"{one['name']}: {one['state']}" for one in stages if one.get("state", "done") != "done"
    ]
    if waiting or result["evaluations_pending"]:
        pending = f"{result['evaluations_pending']} evaluation(s) to come"
        return "\n".join([*waiting, pending, "Follow it with `metalearn status`."])
    parts = []
    if rows := [row for stage in stages for row in _stage_rows(stage)]:
        parts.append(table(["stage", "task", "split", "n", "score", ""], rows))
    scored = {(stage["name"], task) for stage in stages for task in stage["scores"]}
    if any(one["shots"] or (one["stage"], one["task"]) not in scored for one in evaluations):
        last = [one for one in evaluations if one["stage"] == evaluations[-1]["stage"]]
        parts += [_by_shots(last), f"Evaluations: {Path(last[0]['dir']).parent}"]
    if stages:
        parts.append(f"Results and model: {stages[-1]['dir']}")
    return "\n\n".join(parts)


def _stage_rows(stage: dict[str, Any]) -> list[tuple[object, ...]]:
    return [
        (
            stage["name"],
            task,
            split,
            scores["n"],
            metrics_text(scores),
            _what_it_saw(stage) if task == stage["target"] else "",
        )
        for task, splits in stage["scores"].items()
        for split, scores in splits.items()
    ]


def _what_it_saw(stage: dict[str, Any]) -> str:
    return "zero-shot" if stage["zero_shot"] else stage["saw"] and f"saw {stage['saw']}"


def _by_shots(evaluations: list[dict[str, Any]]) -> str:
    """A row for each task, and a column for each number of shots and way to adapt."""
    figures: dict[tuple[str, str, str], dict[tuple[int, str], list[float]]] = {}
    for one in evaluations:
        split = "test" if "test" in one["scores"] else "dev"
        row = figures.setdefault((one["task"], split, one["metric"]), {})
        row.setdefault((one["shots"], one["adapt"]), []).append(one["scores"][split][one["metric"]])
    columns = sorted({column for row in figures.values() for column in row})
    header = [f"{shots}-shot {adapt}" if shots else "0-shot" for shots, adapt in columns]
    spreads = {
        task: [Spread.of(row.get(column, [])) for column in columns]
        for task, row in figures.items()
    }
    rows = [[*task, *(one.text(1) if one else "" for one in row)] for task, row in spreads.items()]
    return table(["task", "split", "metric", *header], rows)
