from pathlib import Path

import pytest

import metalearn
from metalearn.data.examples import Example
from metalearn.tasks.nli import NLI
from metalearn.tasks.swaps import swapped_facts
from tests.helpers import ROOT, json_lines, metrics


def swaps(*rows):
    examples = [
        Example(premise, hypothesis, NLI.labels.index(label)) for premise, hypothesis, label in rows
    ]
    return [(one.first, one.second, NLI.labels[one.gold]) for one in swapped_facts(examples)]


@pytest.mark.parametrize(
    ("premise", "hypothesis", "fact", "other", "elsewhere"),
    [
        ("It fell in {}.", "That was in {}!", "1812", "1066", "It rose in 1066, in 7 days."),
        (
            "She lives in {}.",
            "Her home is in {0}, {0}.",
            "Oslo",
            "Lima",
            "He swims in Lima, in winter.",
        ),
        ("او {} خرید", "او {} را دارد", "کتاب‌ها", "قلم‌ها", "او قلم‌ها فروخت"),
    ],
)
def test_a_shared_fact_gives_way_to_another_of_its_sort(
    premise, hypothesis, fact, other, elsewhere
):
    assert swaps(
        (premise.format(fact), hypothesis.format(fact), "entailment"),
        (elsewhere, elsewhere, "neutral"),
    ) == [
        (premise.format(other), hypothesis.format(other), "entailment"),
        (elsewhere, hypothesis.format(other), "neutral"),
        (premise.format(fact), hypothesis.format(other), "contradiction"),
    ]


def test_no_pair_is_made_where_the_only_other_fact_is_true_too():
    assert not swaps(("It rained in Oslo and in Lima.", "It rained in Oslo.", "entailment"))


def test_only_training_rows_are_added_and_the_plain_task_keeps_its_own(base):
    task = {split: str(ROOT / f"configs/sample/en.{split}.tsv") for split in ("train", "dev")}
    plain, swapped = (
        metalearn.run(
            base
            | {
                "tasks": {"mine": task | more},
                "train": {"tasks": ["mine"], "epochs": 1, "batch_size": 300},
            }
        )["stages"][0]
        for more in ({}, {"swap_facts": True})
    )
    pairs = [sum(record["pairs"] for record in metrics(stage)) for stage in (plain, swapped)]
    assert 300 == pairs[0] < pairs[1] <= 600
    assert len(json_lines(Path(swapped["dir"], "predictions/mine.dev.jsonl"))) == 90


def test_other_kinds_are_refused(base):
    with pytest.raises(metalearn.UserError, match="swap_facts is for NLI, and this is a qa task"):
        metalearn.run(
            base | {"tasks": {"mine": {"kind": "qa", "swap_facts": True}}, "finetune": {}}
        )
