"""The number-aware heads against brute force."""

import itertools
import math
from decimal import Decimal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from metalearn.config.settings import Lengths, ReadOptions
from metalearn.data.corpus import Corpus
from metalearn.data.examples import Example, Examples
from metalearn.data.store import TokenStore
from metalearn.model.reasoning import ReasoningLogits
from metalearn.tasks import task_kind
from metalearn.tasks.drop.derivations import Entry
from metalearn.tasks.drop.sums import FORMS, sums_of_size, work_out

DROP = task_kind("drop")


def tokenizer(splitter=None):
    """Only its offsets matter here."""
    backend = Tokenizer(models.WordLevel({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.BertNormalizer(),
        splitter or pre_tokenizers.BertPreTokenizer(),
    )
    backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def answer(gold):
    texts = gold if isinstance(gold, list) else [str(gold)]
    return [
        {
            "type": "number"
            if not isinstance(gold, list)
            else "spans"
            if len(gold) > 1
            else "span",
            "texts": texts,
        }
    ]


def store_of(cases, kind=DROP, language="en", length=512, splitter=None):
    examples = [
        Example(question, passage, answer(gold), row=row)
        for row, (question, passage, gold) in enumerate(cases, 1)
    ]
    lengths = Lengths(drop_max_length=length, qa_overlap=2)
    return TokenStore.in_memory(kind.encode(examples, tokenizer(splitter), lengths, language))


def targets_and_logits(store, seed=0):
    batch = Corpus({"task": store}).batch(np.arange(len(store)))
    shape = len(store), 26 + 10 * int(batch.lengths.max())
    return torch.from_numpy(batch.targets), 2 * torch.randn(
        shape, generator=torch.Generator().manual_seed(seed)
    )


def every_sum(count):
    """Each sum's form and operands, once: terms that may swap are in order."""
    for form, signs in enumerate(FORMS):
        for chosen in itertools.permutations(range(count), len(signs)):
            alike = chosen[:2] if signs == (1, 1, -1) else chosen
            if list(alike) == sorted(alike):
                yield form, *chosen


def size_of(terms, values):
    return abs(
        sum(sign * values[index] for sign, index in zip(FORMS[terms[0]], terms[1:], strict=True))
    )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers(-5, 30), min_size=1, max_size=7), st.integers(-20, 40))
def test_the_search_finds_every_sum_once(tenths, wanted):
    values, size = tuple(Decimal(n) / 10 for n in tenths), Decimal(wanted) / 10
    found = sums_of_size(size, values)
    assert found == sorted(
        terms for terms in every_sum(len(values)) if size_of(terms, tenths) == abs(wanted)
    )
    assert {Decimal(work_out(terms, size < 0, values)[0]) for terms in found} <= {size}
    signs = (
        one
        for one in itertools.product((-1, 0, 1), repeat=len(tenths))
        if 0 < np.count_nonzero(one) <= 3
    )
    assert 2 * len(found) == sum(abs(np.dot(one, tenths)) == abs(wanted) for one in signs)


def test_arithmetic_is_exact_and_shown():
    values = tuple(map(Decimal, ("0.1", "0.2", "3", "17", "100")))
    assert work_out([1, 0, 1], False, values) == ("0.3", "0.1 + 0.2 = 0.3")
    assert work_out([2, 2, 3], False, values) == ("14", "17 - 3 = 14")
    assert work_out([2, 2, 3], True, values) == ("-14", "3 - 17 = -14")
    assert work_out([4, 2, 3, 4], False, values) == ("80", "100 - 3 - 17 = 80")
    assert work_out([0, 4], False, values) == ("100", "the number 100")


def sum_logits(operands, slots, sums):
    odd_one_out = FORMS.index((1, 1, -1))
    return torch.stack(
        [
            sum(
                operands[slots[index], int(form == odd_one_out and term == 2)]
                for term, index in enumerate(chosen)
            )
            for form, *chosen in sums
        ]
    )


@pytest.mark.parametrize("form", range(len(FORMS)))
def test_decoding_finds_the_likeliest_sum(form):
    values, store = (
        tuple(map(Decimal, (1, 100, 7000, 30000, 400000))),
        store_of([("q", "7000 30000 400000", 4)]),
    )
    sums = [terms for terms in every_sum(5) if terms[0] == form]
    for seed in range(20):
        table, logits = targets_and_logits(store, seed)
        logits[0, Entry.SUM + form] = 99
        best = sums[
            sum_logits(ReasoningLogits.split(logits).operands[0], [0, 1, 8, 10, 12], sums).argmax()
        ]
        (record,) = DROP.decode(DROP.summarise(logits, table).numpy(), store)
        assert abs(Decimal(record["prediction"])) == size_of(best, values)


@pytest.mark.parametrize("way", range(Entry.ELSEWHERE))
def test_the_confidence_is_the_probability_of_the_chosen_derivation(way):
    """Each answer here has one derivation in its way, and the other ways are made unlikely."""
    question, passage = "Ann Lee ?", "Bo Cy 7000 Di 30000 Ed 400000"
    store = store_of([(question, passage, 4)])
    table, logits = targets_and_logits(store, seed=way)
    logits = logits.detach()
    logits[0, : Entry.ELSEWHERE + 1] = -99
    logits[0, [way, Entry.ELSEWHERE]] = torch.tensor([1.0, 0.0])
    heads = ReasoningLogits.split(logits)
    heads.tags[0, [5, 8], 0] = 9  # Bo and Di
    heads.passage[0, 5], heads.negative[0, 0] = 4, 3
    (record,) = DROP.decode(DROP.summarise(logits, table).numpy(), store)
    (answer,) = DROP.as_gold(record)
    gold = Decimal(answer["texts"][0]) if answer["type"] == "number" else answer["texts"]
    table, _ = targets_and_logits(store_of([(question, passage, gold)]))
    likelihood = DROP.losses(logits, table).neg().exp().item()
    assert record["confidence"] == pytest.approx(likelihood, abs=1e-4) and likelihood > 1e-3


def test_the_likelihood_is_the_sum_over_all_derivations():
    # Tokens: 0 [CLS], 1-2 the question, 3 [SEP], 4-11 the passage.
    question, passage = "Ann ?", "Ann Lee 7 Bo 3 Bo 4 Ann"
    store = store_of(
        [(question, passage, gold) for gold in (4, ["Ann"], ["Ann Lee", "Bo"])]
        + [("? " * 9, "x", 55)]
    )
    table, logits = targets_and_logits(store)
    heads = ReasoningLogits.split(logits.double())
    ways = heads.way.softmax(-1)

    values, slots = [1, 100, 7, 3, 4], [0, 1, *(2 + 2 * token for token in (6, 8, 10))]
    number = ways[0, Entry.COUNT] * heads.count[0].softmax(-1)[4]
    for form in range(len(FORMS)):
        sums = [terms for terms in every_sum(5) if terms[0] == form]
        chances = sum_logits(heads.operands[0], slots, sums).softmax(0)
        right = [size_of(terms, values) == 4 for terms in sums]
        number += (
            ways[0, Entry.SUM + form] * chances[right].sum() * heads.negative[0].softmax(-1)[0]
        )

    in_passage, in_question = (
        heads.passage[1, 4:12].softmax(0).prod(1),
        heads.question[1, 1:3].softmax(0).prod(1),
    )
    span = (
        ways[1, Entry.PASSAGE_SPAN] * (in_passage[0] + in_passage[7])
        + ways[1, Entry.QUESTION_SPAN] * in_question[0]
    )

    tags, tagged = torch.nn.functional.pad(heads.tags[2], (0, 1), value=5.0).softmax(-1), 0
    for mentions_of_bo in ([7], [9], [7, 9]):
        chosen = {4: 0, 5: 1} | dict.fromkeys(mentions_of_bo, 0)
        tagged += ways[2, Entry.TAGS] * math.prod(
            tags[token, chosen.get(token, 2)] for token in (1, 2, *range(4, 12))
        )

    expected = -torch.stack([number, span, tagged, ways[3, Entry.ELSEWHERE]]).log().float()
    torch.testing.assert_close(DROP.losses(logits, table), expected)


@pytest.mark.parametrize("scale", [1, 200])
def test_first_and_second_gradients_are_finite(scale):
    store = store_of(
        [("q", "no numbers", 2), ("q", "a 1 b 2 a", ["a", "b"]), ("", "", 101), ("q", "17 3", 14)]
    )
    table, logits = targets_and_logits(store)
    logits = (logits * scale).requires_grad_()
    (first,) = torch.autograd.grad(DROP.losses(logits, table).sum(), logits, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), logits)
    assert first.isfinite().all() and second.isfinite().all() and first.any()


CASES = [
    ("en", "By how much?", "They lost 17-3.", 14, "17 - 3 = 14"),
    ("en", "How much is not?", "It was 60.9% white.", "39.1", "100 - 60.9 = 39.1"),
    ("en", "How many goals?", "He scored, and scored again.", 5, "a count of 5"),
    ("en", "The change?", "From 7.5 to 4.75.", "-2.75", "4.75 - 7.5 = -2.75"),
    ("de", "Wie viele mehr?", "15.633 und zweiundzwanzig", 15611, "15633 - 22 = 15611"),
    ("zh", "多少百万人？", "共有4730万人", "47.3", "the number 47.3"),
    ("fa", "چند؟", "۴۷٫۳ از بیست و یک", "68.3", "47.3 + 21 = 68.3"),
    ("en", "Cats or dogs?", "It barked.", ["dogs"], "a span of the question"),
    ("zh", "谁？", "卡特勒传球", ["卡特勒"], "a span of the passage"),
    ("en", "Who?", "Ann Lee, Bo and Cy met.", ["Ann Lee", "Cy"], "tagged spans"),
    ("en", "Who?", "filler " * 40 + "Ann", ["Ann"], "a span of the passage"),
]


@pytest.mark.parametrize(("language", "question", "passage", "gold", "derivation"), CASES)
def test_what_the_loss_teaches_is_what_is_decoded(language, question, passage, gold, derivation):
    # Split at spaces alone, 17-3 is one token that holds two numbers.
    splitter = pre_tokenizers.WhitespaceSplit() if gold == 14 else None
    store = store_of([(question, passage, gold)], language=language, length=32, splitter=splitter)
    table, logits = targets_and_logits(store)
    logits = (0 * logits).requires_grad_()
    optimiser = torch.optim.Adam([logits], lr=0.5)
    for _ in range(30):
        optimiser.zero_grad()
        DROP.losses(logits, table).sum().backward()
        optimiser.step()
    (record,) = DROP.decode(DROP.summarise(logits.detach(), table).numpy(), store)
    assert (record["reach"], record["derivation"]) == ("exact", derivation)
    assert DROP.judge(record["prediction"], record["gold"], language)["official_em"] == 1


def test_each_question_says_whether_it_is_within_reach():
    far_apart = "1500 Ann " + "filler " * 60 + "Bo 2750"
    cases = [("q", far_apart, gold) for gold in (4250, ["Ann", "Bo"], 2750, 77, [far_apart[5:-5]])]
    for kind, expected in (
        (DROP, ["cut off", "cut off", "exact", "none", "cut off"]),
        (task_kind("drop-span"), ["none", "partial", "exact", "none", "cut off"]),
    ):
        assert [
            note["reach"] for note in store_of(cases, kind, length=32).notes().values()
        ] == expected


def test_the_heads_express_the_answers_in_every_language(real_data):
    shares = {}
    for language in ("en", "de", "zh", "fa"):
        examples = Examples().extend(
            DROP.read(real_data / f"drop/parallel.{language}.json", ReadOptions(), language)
        )
        notes = DROP.encode(examples.usable, tokenizer(), Lengths(), language).notes.values()
        assert len(notes) == 259
        shares[language] = np.mean([note["reach"] == "exact" for note in notes])
    assert shares["en"] >= 0.85 and min(shares.values()) >= shares["en"] - 0.05
