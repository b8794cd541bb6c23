import json

import pytest

import metalearn
from metalearn.tasks import task_kind
from metalearn.tasks.drop.metric import official, official_tokens
from tests.helpers import cli_json


def listed(texts):
    return [texts] if isinstance(texts, str) else texts


def test_every_case_of_the_official_scorer(real_data, tmp_path):
    cases = json.loads((real_data / "drop/drop_eval_cases.json").read_bytes())
    for case in cases["get_metrics"] + cases["computed_extra"]:
        found = official(
            listed(case["prediction"]), [{"type": "span", "texts": listed(case["gold"])}]
        )
        assert found == (case["em"], case["f1"]), case
    for case in cases["normalize"]:
        assert " ".join(official_tokens(case["text"])) == case["normalized"]
    for first, second in cases["normalize_equal"]:
        assert official_tokens(first) == official_tokens(second)
    for case in cases["evaluate_json"]:
        for name in ("annotations", "predictions"):
            (tmp_path / f"{name}.json").write_text(json.dumps(case[name]))
        scores = metalearn.score(tmp_path / "annotations.json", tmp_path / "predictions.json")
        assert (scores["em"], scores["f1"]) == pytest.approx(
            (100 * case["em"], 100 * case["f1"])
        ), case


@pytest.mark.parametrize(
    ("language", "prediction", "gold", "official_f1", "aware_f1"),
    [
        ("de", "3,5", 35, 1, 0),
        ("de", "3,5", 3.5, 0, 1),
        ("de", "3.5", 3.5, 1, 1),
        ("de", "15.633", 15633, 0, 1),
        ("de", "15.633", 15.633, 1, 1),
        ("de", "1.000", 1, 1, 0),
        ("de", "-5", 5, 1, 0),
        ("de", "zwei", 2, 0, 1),
        ("de", "die Packers", "Packers", 0.67, 1),
        ("zh", "十二", 12, 0, 1),
        ("zh", "12码", 12, 0, 0.67),
        ("zh", "绿湾包装工", "绿湾包装工队", 0, 0.91),
        ("zh", "北京。", "北京", 0, 1),
        ("zh", "卡特勒", "四分卫卡特勒", 0, 0.67),
        ("fa", "۴۷٫۳", 47.3, 0, 1),
        ("fa", "هفته 3", "هفته ۴", 0, 0),
        ("en", "12.5%", 12.5, 0, 1),
        ("en", ["b", "the a1"], ["a1", "b", "c"], 0.67, 0.67),
    ],
)
def test_where_the_two_metrics_part(language, prediction, gold, official_f1, aware_f1):
    answer = (
        {"type": "span", "texts": listed(gold)}
        if isinstance(gold, str | list)
        else {"type": "number", "texts": [str(gold)]}
    )
    judged = task_kind("drop").judge(prediction, [answer], language)
    assert (judged["official_f1"], judged["aware_f1"]) == (official_f1, aware_f1)
    assert judged["f1"] == (official_f1 if language == "en" else aware_f1)


def test_score_takes_an_answer_map_and_splits_it_by_type(tmp_path):
    pairs = [
        {"query_id": "a", "question": "有多少百万人？", "answer": {"number": "47.3"}},
        {"query_id": "b", "question": "谁？", "answer": {"spans": ["甲", "乙"]}},
        {
            "query_id": "c",
            "question": "几个？",
            "answer": {"number": "2"},
            "validated_answers": [{"number": "3"}],
        },
        {"query_id": "d", "question": "几个？", "answer": {"number": "2"}},
        {"query_id": "e", "question": "何时？", "answer": {"date": {"year": "2010"}}},
        {"query_id": "f", "question": "？", "answer": {"number": "", "spans": [], "date": {}}},
    ]
    (tmp_path / "gold.json").write_text(json.dumps({"p": {"passage": "4730万", "qa_pairs": pairs}}))
    (tmp_path / "ours.json").write_text(
        json.dumps({"a": "4730万", "b": ["乙", "甲"], "c": 3, "d": "球队"})
    )
    scores = cli_json("score", tmp_path / "gold.json", tmp_path / "ours.json", "--language", "zh")
    assert [scores[key] for key in ("n", "em", "official_em", "missing", "skipped")] == [
        5,
        60,
        40,
        1,
        1,
    ]
    assert {name: one["n"] for name, one in scores["by_type"].items()} == {
        "number": 3,
        "spans": 1,
        "date": 1,
    }
    assert scores["by_type"]["number"]["errors"] == {"another type": 1}
