"""Files as other data sets and tools lay them out, and scores in more languages."""

import json
import unicodedata

import pyarrow
import pyarrow.parquet
import pytest

import metalearn
from metalearn.config.settings import ModelSettings, ReadOptions, Runtime, Task
from metalearn.data.examples import Examples
from metalearn.errors import UserError
from metalearn.model.pretrained import find_model
from metalearn.tasks import task_for_file, task_kind
from metalearn.tasks.tokenising import TaskTokeniser

PASSAGE = "By 2012 the mill was 12 years old, and green."
ASKED = {"id": "a", "question": "How old?"}
ROW = ASKED | {"context": PASSAGE}
SPAN = {"text": "12", "answer_start": 21}
NO_DATE = {"day": "", "month": "", "year": ""}


def write(path, content):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
    else:
        text = content if isinstance(content, str) else json.dumps(content)
        path.write_text(text, encoding="utf-8")
    return path


def examples_in(path, **settings):
    task, kind = task_for_file(path, settings)
    return task, kind, Examples().extend(kind.read(path, task, task.language)).usable


def rows_in(path, **settings):
    task, kind, examples = examples_in(path, **settings)
    return task.kind, [(one.first, one.second, kind.stated_gold(one)) for one in examples]


def to_predict(path, kind="nli", **options):
    examples = task_kind(kind).read(path, ReadOptions(**options), None, with_gold=False)
    return [(one.first, one.second) for one in examples]


def score(tmp_path, row, answer, **reading):
    gold = write(tmp_path / "gold.jsonl", row)
    return metalearn.score(gold, write(tmp_path / "ours.json", {"a": answer}), **reading)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("nli", "no\tfact\tguess\n0\tIt rains.\tThe street is wet.\n"),
        ("nli", "Satz,Folge\nEs regnet.,Die Straße ist nass.\n"),
        ("nli", "前提\t假设\n今天下午下雨了\t街道现在是湿的\n"),
        ("nli", "First thing said;Second thing said;Class\nIt rains.;It is wet.;entailment\n"),
        ("nli", "t\th\tentailment\nIt rains.\tIt is wet.\tyes\n"),
        ("nli", "0\tIt rains.\tIt is wet.\n1\tIt snows.\tIt is cold.\n"),
        ("nli", "0,1\nIt rains.,It is wet.\n"),
        ("qa", "Frage\tText\nWie alt?\tSie ist 12.\n"),
        ("drop", "nr,Frage,Text\n1,Wie alt?,Sie ist 12.\n"),
    ],
)
def test_an_unknown_header_is_refused_with_its_columns(tmp_path, kind, text):
    with pytest.raises(UserError, match=f"no header that names .* start with '{text[0]}"):
        to_predict(write(tmp_path / "a.txt", text), kind)


@pytest.mark.parametrize(
    "text",
    [
        "It rains.\tIt is wet.\n",
        "It rains.,It is wet.,\n",
        "It rains.\tIt is wet.\t-\n",
        "It rains.\tIt is wet.\tja\n",
        "premise,hypothesis\npremise,hypothesis\nIt rains.,It is wet.\n",
    ],
)
def test_data_with_no_header_is_still_read(tmp_path, text):
    assert to_predict(write(tmp_path / "a.txt", text)) == [("It rains.", "It is wet.")]


def test_one_text_to_a_line_is_not_cut_at_its_commas(tmp_path):
    path = write(tmp_path / "a.txt", "Yes, it rains\nNo\nIt snows, I think\n")
    assert to_predict(path, "classification", columns={"text": 1})[0] == ("Yes, it rains", "")


@pytest.mark.parametrize(
    "text",
    [
        "pair_ID\tsentence_A\tsentence_B\tentailment_label\n1\tP\tH\tENTAILMENT\n",
        "pair_ID\tsentence_A\tsentence_B\tscore\tentailment_judgment\n1\tP\tH\t4.5\tENTAILMENT\n",
        "index\tquestion\tsentence\tlabel\n0\tH\tP\tentailment\n",
        json.dumps({"data": [{"context": "P", "hypothesis": "H", "label": "e"}]}),
    ],
    ids=["SICK", "SemEval", "QNLI", "ANLI"],
)
def test_other_sets_columns(tmp_path, text):
    assert rows_in(write(tmp_path / "a.txt", text)) == ("nli", [("P", "H", "entailment")])


@pytest.mark.parametrize(
    ("gold", "predicted"),
    [
        (["not_entailment", "not_entailment", "entailment"], ["contradiction", "neutral", "e"]),
        (["neutral", "contradiction", "entailment"], ["not_entailment", "not_entailment", "e"]),
    ],
)
def test_two_labels_are_scored_against_three(tmp_path, gold, predicted):
    text = "sentence1,sentence2,label\n" + "".join(f"a,b,{label}\n" for label in gold)
    scores = metalearn.score(
        write(tmp_path / "a.csv", text), [{"prediction": x} for x in predicted]
    )
    assert (scores["accuracy"], scores["macro_f1"]) == (100, 100)


QUESTIONS = [ASKED | {"answers": [SPAN]}]
QA_LAYOUTS = {
    "flat.json": {
        "version": 1,
        "data": [ROW | {"answers": {"text": ["12"], "answer_start": [21]}}],
    },
    "one paragraph.json": {"data": [{"paragraphs": {"context": PASSAGE, "qas": QUESTIONS}}]},
    "no articles.json": {"data": [{"id": "p", "context": PASSAGE, "qas": QUESTIONS}]},
    "articles.json": [{"title": "t", "paragraphs": [{"context": PASSAGE, "qas": QUESTIONS}]}],
    "passages.json": [
        {
            "context_text": PASSAGE,
            "qas": [{"query_text": "How old?", "query_id": "a", "answers": ["12"]}],
        }
    ],
    "mrqa.jsonl": '{"header": {"dataset": "x"}}\n'
    + json.dumps({"context": PASSAGE, "qas": [ASKED | {"answers": ["12"]}]}),
    "strings.jsonl": ROW | {"answers": ["12"]},
    "numbers.jsonl": ROW | {"answers": [12]},
    "one string.jsonl": ROW | {"answer": "12"},
    "one object.jsonl": ROW | {"answers": SPAN},
    "no starts.jsonl": ROW | {"answers": {"text": ["12"]}},
    "hub.parquet": [ROW | {"answers": {"text": ["12"], "answer_start": [21]}}],
    "nested.parquet": [{"context": PASSAGE, "qas": QUESTIONS}],
    "columns.tsv": "id\tquestion\tcontext\tanswer_text\tanswer_start\n"
    f"a\tHow old?\t{PASSAGE}\t12\t21",
    "pandas.tsv": f"id\tquestion\tcontext\tanswers\na\tHow old?\t{PASSAGE}\t"
    "{'text': array(['12'], dtype=object), 'answer_start': array([21], dtype=int32)}",
}


@pytest.mark.parametrize("name", QA_LAYOUTS)
def test_qa_in_other_layouts(tmp_path, name):
    task, _, (one,) = examples_in(write(tmp_path / name, QA_LAYOUTS[name]))
    assert (task.kind, one.first, one.second) == ("qa", "How old?", PASSAGE)
    assert (one.gold, one.notes) == ([(21, "12")], {"id": "a"})


def test_an_answer_is_found_across_a_no_break_space(tmp_path):
    row = ASKED | {"context": "It is 12\u00a0years old.", "answers": ["12 years"]}
    assert examples_in(write(tmp_path / "a.json", row))[2][0].gold == [(6, "12\u00a0years")]


def test_a_printed_array_keeps_its_answers_apart(tmp_path):
    text = f"question\tcontext\tanswers\nq\t{PASSAGE}\t['12' 'green']"
    assert rows_in(write(tmp_path / "a.tsv", text))[1][0][2] == ["12", "green"]


@pytest.mark.parametrize("answers", [[[21, "12"], [21, "twelve years"]], ["twelve years"]])
def test_an_answer_that_is_not_in_the_passage_is_scored(tmp_path, answers):
    scores = score(tmp_path, ROW | {"answers": answers}, "Twelve years")
    assert (scores["n"], scores["em"], json.dumps(scores["missing"])) == (1, 100, "0")


def prepared(tiny, tmp_path, rows, **task):
    path = write(tmp_path / "rows.json", rows)
    runtime, settings = Runtime(), ModelSettings(model=str(tiny()), drop_max_length=64)
    task = Task(**{"kind": "qa", "train": path, "test": path} | task)
    model = find_model(settings.model, runtime.cache)
    return TaskTokeniser(runtime).task_data("mine", task, ("train", "test"), model, settings)


def test_such_an_answer_is_in_the_test_split_and_changes_no_training_split(tiny, tmp_path):
    plain = prepared(tiny, tmp_path, [ROW | {"answers": ["12"]}])
    more = prepared(tiny, tmp_path, [ROW | {"answers": ["x", "12"]}, ROW | {"answers": ["x"]}])
    assert more.only("train").identity() == plain.only("train").identity()
    assert more.left_out("train") == {"whose answer is not in the passage": 1}
    assert [note["gold"] for note in more.store("test").notes().values()] == [["12", "x"], ["x"]]


@pytest.mark.parametrize(
    ("language", "changed"), [("my", True), ("fa-IR", True), ("fa", False), ("de", False)]
)
def test_scores_by_an_earlier_metric_are_not_reused(tiny, tmp_path, language, changed):
    data = prepared(tiny, tmp_path, [ROW | {"answers": ["12"]}], language=language)
    earlier = data.model_copy(update={"metric_version": 1})
    assert (data.identity() != earlier.identity()) == changed
    assert data.only("train").identity() == earlier.only("train").identity()


DROP_ROW = {"section_id": "p", "query_id": "a", "passage": PASSAGE, "question": "How many?"}
SEVEN = {"number": "7", "date": NO_DATE, "spans": []}
COLUMNS = {"number": ["8", ""], "date": [NO_DATE] * 2, "spans": [[], ["mill", "green"]]}
FLATTENED = {"spans": ["8", "mill", "green"], "types": ["number", "span", "span"]}
DROP_LAYOUTS = {
    "columns.jsonl": DROP_ROW | {"answer": SEVEN, "validated_answers": COLUMNS},
    "columns.parquet": [DROP_ROW | {"answer": SEVEN, "validated_answers": COLUMNS}],
    "hub.jsonl": DROP_ROW | {"answers_spans": FLATTENED},
    "hub.parquet": [DROP_ROW | {"answers_spans": FLATTENED}],
    "passages.json": [
        {
            "passage": PASSAGE,
            "qa_pairs": [
                {"query_id": "a", "question": "q", "answer": SEVEN, "validated_answers": COLUMNS}
            ],
        }
    ],
}


@pytest.mark.parametrize("name", DROP_LAYOUTS)
def test_drop_in_other_layouts(tmp_path, name, monkeypatch):
    warnings = []
    monkeypatch.setattr("metalearn.data.tables.log.warning", lambda *x: warnings.append(x))
    gold = write(tmp_path / name, DROP_LAYOUTS[name])
    answers = ["8", ["green", "mill"], "number"]
    scores = [metalearn.score(gold, [{"id": "a", "prediction": one}]) for one in answers]
    assert [one["official_em"] for one in scores] == [100, 100, 0]
    assert ("cannot tell" in str(warnings)) == name.startswith("hub")


def test_a_drop_question_with_no_passage_is_not_put_to_a_model(tmp_path, caplog):
    asked = {"qa_pairs": [{"question": "How old?"}]}
    path = write(tmp_path / "a.json", {"a": asked, "b": asked | {"passage": PASSAGE}})
    examples = task_kind("drop").read(path, ReadOptions(), "en", False)
    assert [example.skip for example in examples] == ["with no passage", None]
    assert "passage a, question 1: a question with no passage" in caplog.text


@pytest.mark.parametrize(
    ("cell", "language", "number"),
    [("1.2E+03", "en", "1200"), ("1,200", "en", "1200"), ("4,5", "de", "4.5"), ("−５", "ja", "-5")],
)
def test_a_number_in_a_cell_is_a_number(tmp_path, cell, language, number):
    text = f"question;passage;answer\nq;p;{cell}\n;;total\n"
    _, rows = rows_in(write(tmp_path / "a.csv", text), language=language)
    assert rows == [("q", "p", [{"type": "number", "texts": [number]}])]


@pytest.mark.parametrize(
    ("language", "gold", "part"),
    [
        ("my", "မန္တလေးမြို့", "မန္တလေး"),
        ("km", "ខេត្ត\u200bកំពត", "កំពត"),
        ("lo-LA", "ນະຄອນຫຼວງວຽງຈັນ", "ວຽງຈັນ"),
        ("bod_Tibt", "ལྷ་ས་གྲོང་ཁྱེར", "ལྷ་ས"),
    ],
)
def test_scripts_without_spaces_get_partial_credit(tmp_path, language, gold, part):
    row = ASKED | {"context": gold, "answers": [[0, gold]]}
    assert 40 < score(tmp_path, row, part, language=language)["f1"] < 100
    assert score(tmp_path, row, gold.replace("\u200b", ""), language=language)["em"] == 100


@pytest.mark.parametrize(
    ("language", "gold", "answer"),
    [
        *((code, "۴۱", "41") for code in ("fa-IR", "FA_af", "pes_Arab", "fas")),
        ("en-GB", "the mill", "mill"),
        ("eng_Latn", "the mill", "mill"),
        (None, "café", unicodedata.normalize("NFD", "café")),
    ],
)
def test_the_same_answer_written_otherwise(tmp_path, language, gold, answer):
    row = ASKED | {"context": gold, "answers": [[0, gold]]}
    assert score(tmp_path, row, answer, language=language)["em"] == 100


@pytest.mark.parametrize(
    ("language", "kept"),
    [("fa-IR", "a"), ("zh", "bc"), ("zh-TW", "c"), ("ZH_hans", "b"), ("pt-PT", "e"), ("sw", "f")],
)
def test_a_language_column_is_matched_by_meaning(tmp_path, language, kept):
    codes = ["fa", "zh-Hans", "zho_Hant", "pt-BR", "pt_PT", "swh_Latn"]
    rows = [{"text": t, "label": "x", "lang": c} for t, c in zip("abcdef", codes, strict=True)]
    _, found = rows_in(write(tmp_path / "a.json", rows), language=language)
    assert "".join(row[0] for row in found) == kept


@pytest.mark.parametrize(("language", "held_out"), [("fa-IR", {}), ("de", {"train": [1]})])
def test_passage_ids_match_only_across_languages(tiny, tmp_path, language, held_out):
    row = DROP_ROW | {"answer": "12"}
    train = prepared(tiny, tmp_path, [row], kind="drop", language="fa")
    test = prepared(tiny, tmp_path, [row | {"passage": "12"}], kind="drop", language=language)
    assert train.without_passages_of([test]).held_out == held_out


@pytest.mark.parametrize(
    ("language", "answer"), [("es", "70 000"), ("hi", "70,000"), ("ja", "7万"), ("de-US", "70.000")]
)
def test_a_drop_number_is_scored_by_its_value(tmp_path, language, answer):
    assert score(tmp_path, DROP_ROW | {"answer": 70000}, answer, language=language)["em"] == 100


@pytest.mark.parametrize(
    ("rows", "predictions", "message"),
    [
        ("text,label\na,yes\nb,no\n", [{"prediction": "yes."}], "line 1: unknown label 'yes.'"),
        ("text,label\na,yes\n", [{"id": "a", "prediction": "yes"}], "no row for, like id a"),
        ("text,label\na,yes\nb,#N/A\n", [], "line 3: the label is a spreadsheet's error"),
        ("question,passage,answer\nq,p,#DIV/0!\n", [], "line 2: the answer is a spreadsheet's"),
    ],
)
def test_score_refuses_what_would_be_wrong_in_silence(tmp_path, rows, predictions, message):
    with pytest.raises(UserError, match=message):
        metalearn.score(write(tmp_path / "a.csv", rows), predictions)
