from pathlib import Path

import numpy as np
import pytest

import metalearn
from metalearn.data.examples import Example
from metalearn.runs.folders import StageFolder
from metalearn.tasks.more_pairs import fresh_pairs, swapped_pairs
from metalearn.tasks.nli import NLI
from metalearn.tasks.swaps import swapped_facts
from tests.helpers import ROOT, json_lines, metrics
from tests.reference import sample_rows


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
        ("वह {} में रहती है", "वह {} में है", "दिल्ली", "राँची", "वह राँची गया"),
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


def test_few_shots_see_nothing_of_the_other_rows(base, tmp_path):
    path = tmp_path / "facts.tsv"  # each row has a word of its own
    rows = (f"in unused{n}\tin unused{n} .\t{NLI.labels[n % 3]}\n" for n in range(39))
    path.write_text("premise\thypothesis\tlabel\n" + "".join(rows))

    def run(swap_facts):
        task = {"train": str(path), "test": str(path), "swap_facts": swap_facts}
        result = metalearn.run(
            base
            | {
                "tasks": {"mine": task},
                "target": "mine",
                "finetune": {"examples_per_class": 2, "steps": 1},
            }
        )
        stage = StageFolder.find(result["stages"][0]["dir"]).stage()
        corpus = stage.corpus(["mine"], "train")
        batch = corpus.batch(np.arange(len(corpus)))
        return set(batch.ids.tolist()), np.bincount(batch.targets).tolist()

    (words, sizes), (swapped_words, swapped_sizes) = run(False), run(True)
    assert swapped_words == words
    assert sizes == [2, 2, 2] and swapped_sizes in ([3, 3, 3], [4, 4, 4])


def test_support_rows_are_rows_of_the_file(base):
    task = {split: str(ROOT / f"configs/sample/en.{split}.tsv") for split in ("train", "dev")}
    asked = {"target": None, "evaluate": {"tasks": ["mine"], "shots": [8], "draws": 1}}
    plain, swapped = (
        metalearn.run(base | asked | {"tasks": {"mine": task | more}})["evaluations"][0]
        for more in ({}, {"swap_facts": True})
    )
    assert swapped["support"] == plain["support"]


def test_other_kinds_are_refused(base):
    with pytest.raises(metalearn.UserError, match="swap_facts is for NLI, and this is a qa task"):
        metalearn.run(
            base | {"tasks": {"mine": {"kind": "qa", "swap_facts": True}}, "finetune": {}}
        )


@pytest.mark.parametrize(
    "words",
    [
        "Oslo Lima lies rains far often",
        "दिल्ली राँची स्थित बारिश दूर अक्सर",
        "تهران کرمان واقع می‌بارد دور اغلب",
        "ጎንደር ሐረር ትገኛለች ይዘንባል ሩቅ ብዙ",
    ],
)
def test_unlabelled_pairs_are_made_in_any_script_with_spaces(words):
    first, second, lies, rains, far, often = words.split()
    rows = [
        (f"{first} {lies} {far}", f"{first} {lies}"),
        (f"{second} {lies} {far}", f"{second} {far}"),
        (f"{first} {rains} {often}", f"{rains} {often}"),
    ]
    # The last hypothesis shares no word with another premise.
    assert set(fresh_pairs(rows, 5)) == {
        (rows[1][0], rows[0][1]),
        (rows[2][0], rows[0][1]),
        (rows[0][0], rows[1][1]),
    }
    assert set(swapped_pairs(rows[:2], 1)) == {
        (rows[0][0], f"{second} {lies}"),
        (f"{first} {lies} {far}", f"{first} {far}"),
    }


def test_a_hypothesis_is_paired_afresh_with_the_premise_that_shares_its_rarest_words():
    rows = [("the a b", "the zebra"), ("the c d", "?"), ("one zebra ran", "?"), ("the e f", "?")]
    assert fresh_pairs(rows, 0.25) == [("one zebra ran", "the zebra")]


@pytest.mark.parametrize("make", [fresh_pairs, swapped_pairs])
def test_asking_for_more_pairs_only_adds_to_them(make):
    rows = [(row["premise"], row["hypothesis"]) for row in sample_rows("nli-en")]
    few, many = make(rows, 0.5), make(rows, 2)
    assert len(few) == len(rows) // 2 < len(many) == len(set(many))
    assert many[: len(few)] == few
    assert not make([("?", "!")], 1)
