from typing import Annotated, Any

import typer

from metalearn.cli.common import Cluster, Config, Json, Overrides, emit, table
lazy from metalearn.cluster import api
lazy from metalearn.config.overrides import parse_overrides


def run(
    config: Config,
    overrides: Overrides = None,
    cluster: Cluster = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="With --cluster, return only when the jobs have ended.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run one experiment. Finished stages are reused, and a stopped one carries on."""
    result = api.run(config, parse_overrides(overrides or []), cluster, wait)
    emit(result, describe_stages(result["stages"]), as_json)


def describe_stages(stages: list[dict[str, Any]]) -> str:
    if waiting := [
        f"{stage['name']}: {stage['state']}"
        for stage in stages
        if stage.get("state", "done") != "done"
    ]:
        return "\n".join([*waiting, "Follow it with `metalearn status`."])
    rows = [
        (stage["name"], task, split, scores["n"], describe_metrics(scores), _remark(stage, task))
        for stage in stages
        for task, splits in stage["scores"].items()
        for split, scores in splits.items()
    ]
    return f"{table(['stage', 'task', 'split', 'n', 'score', ''], rows)}\n\nResults and model: {stages[-1]['dir']}"


def describe_metrics(scores: dict[str, Any]) -> str:
    """DROP's two metrics are shown under their own names, and `em` and `f1` would only repeat one of them."""
    hidden = ("n", "em", "f1") if "official_f1" in scores else ("n",)
    figures = {
        name: value
        for name, value in scores.items()
        if name not in hidden and not isinstance(value, dict)
    }
    return ", ".join(f"{name} {value:.2f}" for name, value in figures.items())


def _remark(stage: dict[str, Any], task: str) -> str:
    return "zero-shot" if stage["zero_shot"] and task == stage["target"] else ""
