from pathlib import Path

import pytest

import metalearn
from metalearn.data.examples import Example
from metalearn.tasks.nli import NLI
from metalearn.tasks.swaps import swapped_facts
from tests.helpers import ROOT, json_lines, metrics


def swaps(*rows):
    examples = [Example(premise, hypothesis, NLI.labels.index(label)) for premise, hypothesis, label in rows]
    return [(one.first, one.second, NLI.labels[one.gold]) for one in swapped_facts(examples)]


@pytest.mark.parametrize(
    ("premise", "hypothesis", "elsewhere", "expected"),
    [
        ("It fell in 1812.", "That was in 1812!", "It rose in 1066, in 7 days.", "That was in 1066!"),
        ("She lives in Oslo.", "Her home is in Oslo.", "He swims in Lima, in winter.", "Her home is in Lima."),
        ("او کتاب‌ها خرید", "او کتاب‌ها را دارد", "او قلم‌ها فروخت", "او قلم‌ها را دارد"),
    ],
)
def test_a_shared_fact_gives_way_to_another_of_its_sort(premise, hypothesis, elsewhere, expected):
    made = swaps((premise, hypothesis, "entailment"), (elsewhere, elsewhere, "neutral"))
    assert made == [(premise, expected, "contradiction")]


def test_no_pair_is_made_where_the_only_other_fact_is_true_too():
    assert not swaps(("It rained in Oslo and in Lima.", "It rained in Oslo.", "entailment"))


def test_only_training_rows_are_added_and_the_plain_task_keeps_its_own(base):
    task = {split: str(ROOT / f"configs/sample/en.{split}.tsv") for split in ("train", "dev")}
    plain, swapped = (
        metalearn.run(base | {"tasks": {"mine": task | more}, "train": {"tasks": ["mine"], "epochs": 1}})["stages"][0]
        for more in ({}, {"swap_facts": True})
    )
    pairs = [sum(record["pairs"] for record in metrics(stage)) for stage in (plain, swapped)]
    assert 300 == pairs[0] < pairs[1] <= 400
    assert len(json_lines(Path(swapped["dir"], "predictions/mine.dev.jsonl"))) == 90


def test_other_kinds_are_refused(base):
    with pytest.raises(metalearn.UserError, match="swap_facts is for NLI, and this is a qa task"):
        metalearn.run(base | {"tasks": {"mine": {"kind": "qa", "swap_facts": True}}, "finetune": {}})
