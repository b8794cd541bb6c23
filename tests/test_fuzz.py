"""Whatever a file holds, a reader gives rows or a message."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from metalearn.config.documents import parse_yaml
from metalearn.config.settings import ReadOptions
from metalearn.errors import UserError
from metalearn.tasks import task_kind
from tests.tiny import SAMPLE

seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)
FILES = {
    "nli": "".join((SAMPLE / "en.dev.tsv").read_text(encoding="utf-8").splitlines(True)[:3]),
    "qa": "".join((SAMPLE / "fa.qa-dev.jsonl").read_text(encoding="utf-8").splitlines(True)[:2]),
    "drop": json.dumps({"p": json.loads((SAMPLE / "en.drop-dev.json").read_bytes())["dev1"]}),
}
PIECES = [
    *'"\t,;|\n\r\0{}[]:\\',
    "",
    "null",
    "1e999",
    "-1",
    "\ufeff",
    "\\ud800",
    '""',
    "{}",
    "[[]]",
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "7", "x", "1e9", "9" * 99]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["number", "spans", "date", "day", "text", "answer_start"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)


def read(kind, path):
    """With all that `score` does to a gold answer."""
    kind = task_kind(kind)
    examples = [example for example in kind.read(path, ReadOptions(), "de") if not example.skip]
    return [kind.judge("neutral", kind.stated_gold(example), "de") for example in examples]


@pytest.mark.parametrize("kind", FILES)
@seeded
@given(
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(PIECES)),
        min_size=1,
        max_size=3,
    )
)
def test_damaged_text(tmp_path_factory, kind, edits):
    text, path = FILES[kind], tmp_path_factory.getbasetemp() / "damaged.txt"
    for where, cut, piece in edits:
        text = text[: int(where * len(text))] + piece + text[int(where * len(text)) + cut :]
    path.write_text(text, encoding="utf-8", newline="")
    try:
        read(kind, path)
    except UserError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("kind", ["qa", "drop"])
@seeded
@given(VALUES, VALUES)
def test_answers_of_any_shape(tmp_path_factory, kind, answer, others):
    path = tmp_path_factory.getbasetemp() / "shapes.jsonl"
    row = {
        "question": "q",
        "passage": "x 7",
        "answer": answer,
        "answers": answer,
        "validated_answers": others,
    }
    path.write_text(json.dumps(row))
    with contextlib.suppress(UserError):
        assert all(0 <= judged["f1"] <= 1 for judged in read(kind, path))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000, "nested hundreds of levels"),
        (
            json.dumps({"question": "q" * 1_000_001, "passage": "p", "answer": "a"}),
            "line 1: a text of 1,000,001",
        ),
        ('{"p": {"qa_pairs": [1]}, "p": {"qa_pairs": []}}', "the key 'p' stands twice"),
        ('{"answer": ' + "9" * 5000 + "}", "line 1: .*digits"),
    ],
    ids=["nesting", "length", "twice", "digits"],
)
def test_limits(tmp_path, text, message):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read("drop", tmp_path / "rows.json")


def test_deep_settings_are_refused():
    with pytest.raises(UserError, match="nested hundreds of levels"):
        parse_yaml("a: " + "[" * 600 + "]" * 600, "deep.yaml")
