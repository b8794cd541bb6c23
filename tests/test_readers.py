import csv
import gzip
import io
import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from metalearn.config.settings import Task
from metalearn.data.examples import Examples
from metalearn.errors import UserError
from metalearn.tasks import task_kind
from metalearn.tasks.nli import NLI

HEADER = ["premise", "hypothesis", "label"]
ROWS = [
    ['"No," she said', "NA", "entailment"],
    ['It is 5" long; or more', "null", "neutral"],
    ["او آمد، دیر", 'He said "late"', "contradiction"],
]


def read(path, content=None, **task):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    task = Task(**task)
    return Examples().extend(task_kind(task.kind).read(path, task, task.language))


def rows_of(examples):
    return [
        [example.first, example.second, NLI.labels[example.gold]] for example in examples.usable
    ]


def numbers_of(examples):
    return [example.row for example in examples.usable]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def as_bare_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FORMS = {
    "comma.csv": as_csv([HEADER, *ROWS]),
    "semicolon.csv": as_csv([HEADER, *ROWS], delimiter=";"),
    "quoted tabs.csv": as_csv([HEADER, *ROWS], delimiter="\t"),
    "all quoted.csv": as_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "bare quotes.tsv": as_bare_tsv([HEADER, *ROWS]),
    "no header.tsv": as_bare_tsv(ROWS),
    "no header.csv": as_csv(ROWS),
    "bom.csv": "\ufeff" + as_csv([HEADER, *ROWS]),
    "title and gaps.csv": as_csv(
        [["Our data", "", ""], [], HEADER, ROWS[0], ["", "", ""], *ROWS[1:], []]
    ),
    "other headers.csv": as_csv(
        [
            ["id", " Gold Label", "SENTENCE2", "Sentence1 "],
            *([1, f" {c.upper()} ", b, a] for a, b, c in ROWS),
        ]
    ),
    "packed.tsv.gz": gzip.compress(as_bare_tsv([HEADER, *ROWS]).encode()),
    "lines.json": "\n\n".join(map(json.dumps, OBJECTS)),
    "array.json": json.dumps(OBJECTS, indent=1),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_examples(tmp_path, name):
    examples = read(tmp_path / name, FORMS[name])
    assert (rows_of(examples), numbers_of(examples), examples.skipped) == (ROWS, [1, 2, 3], {})


SENTENCES = st.text(" ab\",;\t\n'|\u2028س", min_size=1).map(str.strip).filter(bool)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    rows=st.lists(
        st.tuples(SENTENCES, SENTENCES, st.sampled_from(NLI.labels)).map(list),
        min_size=1,
        max_size=5,
    ),
    delimiter=st.sampled_from("\t,;"),
)
def test_any_text_survives_a_csv_writer(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    text = as_csv([HEADER, *rows], delimiter=delimiter)
    # A row over several lines is ambiguous if each line with a quote could be a whole row itself.
    if any("\n" in sentence for row in rows for sentence in row):
        assume(any('"' in line and line.count(delimiter) != 2 for line in text.split("\n")))
    assert rows_of(read(path, text)) == rows


def test_bare_quotes_never_merge_rows(tmp_path):
    rows = [['"Wait', "a", "neutral"], ["b", "c", "neutral"], ['for me"', "d", "entailment"]]
    assert rows_of(read(tmp_path / "a.tsv", as_bare_tsv([HEADER, *rows]))) == rows


def test_skipped_rows_are_counted_and_leave_gaps(tmp_path):
    rows = [
        ["a", "b", "-"],
        ["a", "b", "e"],
        ["a", "b", ""],
        ["", "b", "n"],
        ["a", "b", "contradictory"],
    ]
    examples = read(tmp_path / "a.tsv", as_bare_tsv([HEADER, *rows]))
    assert ([row[2] for row in rows_of(examples)], numbers_of(examples)) == (
        ["entailment", "contradiction"],
        [2, 5],
    )
    assert examples.skipped == {"without a gold label": 2, "with an empty sentence": 1}


def test_stated_columns_and_labels(tmp_path):
    text = "x\ty\tp\th\t0\nx\ty\tp\th\t2.0\nx\ty\tp\th\t-1\n"
    layout = {
        "columns": {"premise": 3, "hypothesis": 4, "label": 5},
        "labels": "contradiction,entailment,neutral",
    }
    assert rows_of(read(tmp_path / "a.tsv", text, **layout)) == [
        ["p", "h", "contradiction"],
        ["p", "h", "neutral"],
    ]
    layout = {
        "columns": {"premise": "Satz", "hypothesis": "Folge"},
        "labels": {"ja": "entailment", "?": None},
    }
    assert rows_of(read(tmp_path / "b.csv", "Folge,Satz,label\nh,p,Ja\nh,p,?\n", **layout)) == [
        ["p", "h", "entailment"]
    ]


def test_a_file_of_several_languages_gives_the_tasks_own(tmp_path):
    examples = read(
        tmp_path / "a.tsv",
        "language\tpremise\thypothesis\tlabel\nen\ta\tb\te\nde\tc\td\tn\n",
        language="de",
    )
    assert (rows_of(examples), examples.skipped) == (
        [["c", "d", "neutral"]],
        {"in another language": 1},
    )
    with pytest.raises(UserError, match="holds the languages de, en, and the task's is fa"):
        read(tmp_path / "a.tsv", language="fa")


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), tmp_path / "a.parquet")
    assert rows_of(read(tmp_path / "a.parquet")) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            'premise,hypothesis,label\n"two\nlines",b,e\na,b,maybe\n',
            r"a.csv, line 4: unknown label 'maybe'",
        ),
        ("a.csv", "premise,hypothesis,label\na,b,1\n", r"line 2: unknown label '1'.*labels: \["),
        (
            "a.csv",
            "premise,hypothesis,label\na, with comma,b,e\n",
            "line 2: 4 columns where 3 were expected",
        ),
        (
            "a.csv",
            'premise,hypothesis,label\na,b,e\n"open,b,c,e\na,b,e\n',
            "line 3: broken quoting",
        ),
        (
            "a.csv",
            "premise,hypothesis,verdict\na,b,e\n",
            "no label column among premise, hypothesis, verdict",
        ),
        ("a.csv", "premise,hypothesis,label,label\na,b,e,n\n", "several columns are named 'label'"),
        ("a.tsv", "a\tb\tc\td\te\n", "columns: {premise: 1"),
        (
            "a.jsonl",
            '{"premise": "a", "hypothesis": "b", "label": "e"}\n{"premise": \n',
            "line 2: not valid JSON",
        ),
        (
            "a.jsonl",
            '{"premise": {"en": "a"}, "hypothesis": "b", "label": "e"}',
            "line 1: a sentence must be text",
        ),
        ("a.csv", "premise,hypothesis,label\né,b,e".encode("cp1252"), "not UTF-8"),
        ("a.csv.gz", b"plain", "cannot read"),
        ("a.parquet", b"plain", "cannot read"),
        ("a.csv", "\n", "is empty"),
        ("a.csv", None, "No such file"),
    ],
)
def test_bad_input_is_named_with_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path / name, content)


XNLI_LANGUAGES = ["en", "es", "de", "fr", "ar", "tr", "ur", "zh"]
PUBLIC_COUNTS = {
    "farstail/Train-word.csv": (7266, 0),
    "farstail/Val-word.csv": (1537, 0),
    "farstail/Test-word.csv": (1564, 0),
    **{f"xnli/dev-{language}.tsv": (2490, 0) for language in XNLI_LANGUAGES},
    **{f"xnli/test-{language}.tsv": (5010, 0) for language in XNLI_LANGUAGES},
    "mnli/mnli_train.tsv": (20000, 0),
    "mnli/mnli_val.tsv": (5000, 0),
    "wiki_nli/train.tsv": (8500, 0),
    "wiki_nli/val.tsv": (1268, 0),
    "parsinlu/entailment/train.csv": (754, 1),
    "parsinlu/entailment/dev.csv": (270, 0),
    "parsinlu/entailment/test.csv": (1673, 2),
    "format_samples/xnli/xnli.dev.tsv": (15, 0),
    "format_samples/xnli/xnli.dev.jsonl": (5, 0),
    "format_samples/xnli/multinli.train.zh.tsv": (4, 0),
    "format_samples/xnli/xtreme-unlabelled-test-de.tsv": (0, 20),
    "format_samples/snli_1.0/snli.jsonl": (3, 0),
    "format_samples/multinli_1.0/multinli_1.0_train.jsonl": (5, 0),
}


@pytest.mark.parametrize("name", PUBLIC_COUNTS)
def test_public_files_give_their_published_counts(real_data, name):
    if not (real_data / name).exists():
        pytest.skip(f"{name} is not in METALEARN_DATA")
    examples = read(real_data / name)
    assert (len(examples), examples.skipped.total()) == PUBLIC_COUNTS[name]
    if name == "farstail/Test-word.csv":
        assert Counter(row[2] for row in rows_of(examples)) == {
            "entailment": 519,
            "neutral": 535,
            "contradiction": 510,
        }
        hard = Counter(
            bias
            for example in examples.usable
            for bias, is_hard in example.notes["hard"].items()
            if is_hard
        )
        assert hard == {"hypothesis": 699, "overlap": 681}
