"""The predictions in results/ give the scores that the docs state."""

import json

import pytest

import metalearn
from metalearn.config.experiment import known_tasks, load_experiment
from tests.helpers import ROOT, json_lines

PREDICTIONS = ROOT / "results/predictions"
ORIGINS = json.loads((PREDICTIONS / "index.json").read_bytes())


def test_each_file_has_an_origin_and_nothing_of_the_data():
    files = list(PREDICTIONS.glob("*.jsonl"))
    assert {path.stem for path in files} == ORIGINS.keys() != set()
    for path in files:
        keys = {tuple(record) for record in json_lines(path)}
        assert keys in ({("row", "prediction")}, {("id", "prediction")})


@pytest.mark.parametrize("name", ORIGINS)
def test_rescoring_gives_the_stated_score(real_data, name):
    origin = ORIGINS[name]
    task = known_tasks(load_experiment({}))[origin["task"]]
    gold = real_data / task.test[0].stand_in
    if not gold.exists():
        pytest.skip(f"{real_data} has no {origin['task']}")
    found = metalearn.score(
        gold, PREDICTIONS / f"{name}.jsonl", kind=task.kind, language=task.language
    )
    assert (found[origin["metric"]], found["missing"]) == (pytest.approx(origin["score"]), 0)
    assert f"{origin['score']:.2f}" in (ROOT / "docs/results.md").read_text(encoding="utf-8")
