"""What Excel saves: workbooks, and UTF-16 text."""

import datetime
import json

import pytest

import metalearn
from metalearn.errors import UserError
from tests.test_readers import HEADER, ROWS, as_csv
from tests.test_real_files import rows_in
from tests.workbooks import write_workbook

PASSAGE = "The boat is red, and 12 years old."
TABLES = {
    "nli": [HEADER, *ROWS],
    "classification": [["text", "label"], ["Mvua, tena", "hali"], ["باران", "خبر"]],
    "qa": [["id", "question", "context", "answer"], [7, "Age?", PASSAGE, 12]],
    "drop": [["query_id", "question", "passage", "answer"], [7, "Half?", PASSAGE, 6]],
}


def save(path, rows):
    if path.suffix.lower() == ".xlsx":
        return write_workbook(path, data=rows)
    encoding = "utf-16" if path.suffix == ".txt" else "utf-8"
    path.write_text(as_csv(rows, delimiter="\t"), encoding=encoding, newline="")
    return path


@pytest.mark.parametrize("name", ["a.xlsx", "A.XLSX", "unicode.txt"])
@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_reads_as_from_tsv_and_is_scored(tmp_path, kind, name):
    header, *rows = TABLES[kind]
    gold = save(tmp_path / name, [["Our data"], [], header, [], *rows])
    assert rows_in(gold) == rows_in(save(tmp_path / "plain.tsv", TABLES[kind]))
    assert rows_in(gold)[0] == kind
    answers = [[n, row[-1]] for n, row in enumerate(rows, start=1)]
    scores = metalearn.score(gold, save(tmp_path / f"p-{name}", [["row", "prediction"], *answers]))
    assert (scores["n"], scores.get("accuracy", scores.get("em"))) == (len(rows), 100)


@pytest.mark.parametrize("name", ["a.xlsx", "unicode.txt"])
def test_predict_reads_them(tiny, tmp_path, name):
    support = save(tmp_path / f"support-{name}", [["text", "label"], ["in", True], ["the", False]])
    model = metalearn.Predictor(tiny()).with_support(support)
    records = model.predict(save(tmp_path / name, [["text"], ["the"], [], ["in"]]))
    assert [(one["row"], one["prediction"].lower()) for one in records] == [
        (1, "false"),
        (2, "true"),
    ]


def test_json_in_utf16(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "a", "label": "b"}]), encoding="utf-16")
    assert rows_in(tmp_path / "a.json") == ("classification", [("a", "", "b")])


def test_cells_read_as_a_spreadsheet_shows_them(tmp_path):
    cells = [12, 0.1 + 0.2, 1e-7, 123456789012345, True, datetime.date(2024, 2, 1), "007"]
    book = write_workbook(tmp_path / "a.xlsx", data=[["text", "label"], *([x, 1] for x in cells)])
    texts = ["12", "0.3", "0.0000001", "123456789012345", "TRUE", "2024-02-01", "007"]
    assert rows_in(book) == ("classification", [(text, "", "1") for text in texts])


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    rows = [["context", "question", "answer"], [PASSAGE, "Age?", 12], [None, "Colour?", "red"]]
    book = write_workbook(tmp_path / "a.xlsx", merged="A2:A3", data=rows)
    assert rows_in(book)[1] == [("Age?", PASSAGE, ["12"]), ("Colour?", PASSAGE, ["red"])]


def test_the_sheet_with_the_columns_is_read_and_two_are_never_guessed_between(tmp_path):
    table, other = TABLES["nli"], [HEADER, ["a", "b", "neutral"]]
    book = write_workbook(
        tmp_path / "a.xlsx", notes=[["Read me"]], hidden=other, data=table, end=[]
    )
    assert rows_in(book)[1] == list(map(tuple, ROWS))
    book = write_workbook(tmp_path / "b.xlsx", train=table, test=other)
    with pytest.raises(UserError, match=r"any of the sheets train, test.*`sheet: train`"):
        rows_in(book)
    assert rows_in(book, sheet="test")[1] == [("a", "b", "neutral")]
    with pytest.raises(UserError, match="no sheet 'tset', did you mean 'test'"):
        rows_in(book, sheet="tset")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["text", "label"], [], ["a", "#N/A"]], "sheet data, row 3: the label cell holds .* #N/A"),
        (
            [["question", "context", "answer"], ["Score?", "Won 3-1.", datetime.date(2024, 3, 1)]],
            "row 2: the answer is stored as the date 2024-03-01",
        ),
        ([], "a.xlsx is empty"),
        (None, "cannot read .*a.xlsx"),
    ],
)
def test_a_bad_workbook_is_named_with_its_cause(tmp_path, rows, message):
    (tmp_path / "a.xlsx").write_text("not a workbook")
    if rows is not None:
        write_workbook(tmp_path / "a.xlsx", data=rows)
    with pytest.raises(UserError, match=message):
        rows_in(tmp_path / "a.xlsx")
