"""Training data that would give a meaningless model or dev score is refused before training."""

import json
from pathlib import Path

import pytest

import metalearn
from metalearn.errors import UserError
from tests.reference import sample_rows
from tests.test_runs import names
from tests.tiny import SAMPLE


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


@pytest.mark.parametrize("case", ["same file", "shuffled copy", "capped", "earlier stage"])
def test_a_dev_set_that_is_trained_on_is_refused(base, tmp_path, case):
    dev, settings = str(SAMPLE / "fa.dev.tsv"), base | {"finetune": {"steps": 1}}
    copy = write_rows(tmp_path / "copy.jsonl", sample_rows("nli-fa", "dev")[::-1])
    changes = {
        "same file": {"tasks.nli-fa": {"train": dev, "dev": dev}},
        "shuffled copy": {"tasks.nli-fa": {"train": [SAMPLE / "fa.train.tsv", copy], "dev": dev}},
        "capped": {"tasks.nli-fa": {"train": dev, "dev": dev}, "max_rows.train": 9},
        "earlier stage": {"tasks.other": {"train": copy}, "train.tasks": ["other"]},
    }
    with pytest.raises(UserError, match=r"fa\.dev\.tsv: 90 of nli-fa's 90 dev rows are also train"):
        metalearn.run(settings, changes[case])
    assert not Path(base["out"]).exists()


def test_a_small_training_set_inside_a_large_dev_set_is_refused(base, tmp_path):
    task = {"train": write_rows(tmp_path / "a.jsonl", sample_rows("nli-fa", "dev")[:12])}
    task["dev"] = SAMPLE / "fa.dev.tsv"
    with pytest.raises(UserError, match="12 of nli-fa's 90 dev rows are also training rows"):
        names(base | {"tasks": {"nli-fa": task}, "finetune": {}})


def test_a_few_shared_dev_rows_are_counted(base, tmp_path, caplog):
    rows = sample_rows("nli-fa", "dev")
    task = {"train": write_rows(tmp_path / "a.jsonl", rows[:50])}
    task["dev"] = write_rows(tmp_path / "b.jsonl", rows[47:])
    assert names(base | {"tasks": {"nli-fa": task}, "finetune": {}})
    assert "3 of nli-fa's 43 dev rows are also training rows" in caplog.text


def test_a_head_that_would_see_one_label_is_refused(base, tmp_path, caplog):
    neutral = [row for row in sample_rows("nli-en") if row["label"] == "neutral"]
    settings = base | {"tasks": {"one": {"train": write_rows(tmp_path / "one.jsonl", neutral)}}}
    with pytest.raises(UserError, match=r"one\.jsonl: every training row of one has the label neu"):
        metalearn.run(settings, {"train.tasks": ["one", "qa-fa"]})
    assert not Path(base["out"]).exists()
    assert names(settings, {"train.tasks": ["one", "nli-es"]})
    assert "one has no training row of entailment, contradiction" in caplog.text
