"""Families of tasks, the built-in classification tasks, and the file layouts that these have."""

import json

import pytest

import metalearn
from metalearn.cli import app
from metalearn.config.experiment import known_tasks, load_experiment
from metalearn.config.settings import Runtime
from metalearn.config.tasks import LABELLED_SPLITS, SPLITS, Source, Task
from metalearn.data.languages import parse_language, same_language
from metalearn.data.sources import fetch, without_credentials
from metalearn.errors import UserError
from metalearn.model.pretrained import find_model
from metalearn.runs.inputs import DataInputs
from metalearn.tasks import task_kind
from metalearn.tasks.tokenising import TaskTokeniser
from metalearn.training.recipe import named_tasks
from tests.test_real_files import rows_in, write

PAIRS = [["wake me at 6", "alarm"], ['play "Help"', "music"], ["is it on, or off?", "alarm"]]
READ = [(text, "", label) for text, label in PAIRS]
TEXTS, LABELS = ("".join(f"{cell}\n" for cell in column) for column in zip(*PAIRS, strict=True))
FAMILY = """
news-{language}:
  kind: classification
  languages: {sw: swahili, no: norwegian}
  train: "{folder}/train.{language}.csv"
  test: [{stand_in: "{language}.csv"}]
news-no: {test: null}
"""


def tasks_of(tmp_path, text, **settings):
    return known_tasks(load_experiment({"sources": write(tmp_path / "s.yaml", text)} | settings))


def rows_of_task(task, split, runtime):
    files = [(fetch(source, runtime), source) for source in task.sources(split)]
    kind = task_kind(task.kind)
    kind = kind.with_labels(kind.find_labels(files, task.language))
    examples = [one for file in files for one in kind.read(*file, task.language)]
    return [(one.first, one.second, kind.stated_gold(one)) for one in examples if not one.skip]


def two_files(tmp_path, texts=TEXTS, labels=LABELS, /, **settings):
    source = {"path": write(tmp_path / "seq.in", texts), "label_file": tmp_path / "label"}
    write(tmp_path / "label", labels)
    return Task(kind="classification", train=source, **settings)


def test_a_family_has_one_task_for_each_language(tmp_path):
    tasks = tasks_of(tmp_path, FAMILY)
    assert list(tasks) == ["news-no", "news-sw"]
    assert tasks["news-sw"] == Task(
        kind="classification",
        language="sw",
        train=tmp_path / "swahili/train.sw.csv",
        test={"stand_in": "sw.csv"},
    )
    assert tasks["news-no"].train and not tasks["news-no"].test


def test_a_file_that_extends_another_changes_a_family_or_one_of_its_tasks(tmp_path):
    tasks = tasks_of(
        tmp_path,
        "extends: full\nsib-{language}: {dev: null}\nsib-eng_Latn: {test: null}",
        tasks={"sib-pes_Arab": {"test": "mine.csv"}},
    )
    assert [bool(getattr(tasks["sib-eng_Latn"], split)) for split in LABELLED_SPLITS] == [
        True,
        False,
        False,
    ]
    assert tasks["sib-deu_Latn"].test and not tasks["sib-pes_Arab"].train


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a-{language}: {test: x}", "needs a list of `languages`"),
        ("a-{language}: {languages: []}", r"a-\{language\}.languages"),
        ("a-{language}: {languages: sw yo}", "sw yo"),
        ("a-{language}: {languages: [sw], tset: x}", "'a-sw.tset', did you mean 'test'"),
        ("a: {test: {path: x, label_file: {hub: y, split: z}}}", "two text files"),
        ("a: {columns: {text: null}}", "text needs a column"),
    ],
)
def test_a_wrong_sources_file_is_explained(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        dict(tasks_of(tmp_path, text))


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("sib-fa", "did you mean 'sib-pes_Arab' or 'sib-prs_Arab'"),
        ("sib200-pes_Arab", "did you mean 'sib-pes_Arab'"),
        ("sib-xx", "`metalearn data tasks` lists the 205 languages"),
        ("nusax-javanese", "has the languages ace, ban"),
        ("zzz", r"qa-fa, sib-\{language\}$"),
    ],
)
def test_an_unknown_task_gets_a_short_hint(name, hint):
    with pytest.raises(UserError, match=hint) as error:
        named_tasks(load_experiment({}), [name], "x")
    assert len(str(error.value)) < 400


@pytest.mark.parametrize("sources", ["full", "small", "paper"])
def test_the_classification_tasks_are_pinned_and_have_stand_ins(sources):
    known = known_tasks(load_experiment({"sources": sources}))
    tasks = [task for task in known.values() if task.kind == "classification"]
    assert len(tasks) == 205 + 12 + 17 + 14 + 3
    for task in tasks:
        assert task.test and parse_language(task.language).likeliest().script
        for file in (f for split in SPLITS for one in task.sources(split) for f in one.files()):
            assert len(file.url.split("/")[5]) == 40 and "{" not in file.url + file.stand_in
            assert file.url.endswith(file.stand_in.partition("/")[2])
    assert same_language(known["sib-pes_Arab"].language, known["nli-fa"].language)
    assert same_language(known["sib-swh_Latn"].language, known["injongo-swa"].language)


def test_data_tasks_lists_a_family_by_its_languages(capsys):
    app(["data", "tasks"], standalone_mode=False)
    text = capsys.readouterr().out
    assert "hwu64" in text and "pes_Arab" in text and len(text.splitlines()) < 60
    app(["data", "tasks", "--json"], standalone_mode=False)
    assert json.loads(capsys.readouterr().out)["tasks"]["afrisenti-tir"]["splits"] == [
        "dev",
        "test",
    ]


def test_fetching_every_task_leaves_out_families(tmp_path, server):
    family = {"languages": ["de"], "test": server[0] + "/{language}.dev.tsv"}
    tasks = {"a-{language}": family, "b": {"test": f"{server[0]}/en.dev.tsv"}}
    sources = write(tmp_path / "s.yaml", tasks)
    app(["data", "fetch", f"sources={sources}", f"cache={tmp_path}"], standalone_mode=False)
    assert server[1] == ["/en.dev.tsv"]


def test_a_language_column_can_be_ignored(tmp_path):
    rows = [
        {"text": text, "intent": label, "language": language}
        for (text, label), language in zip(PAIRS, ["amh", "ewe", "hau"], strict=True)
    ]
    (tmp_path / "injongo/eng").mkdir(parents=True)
    write(tmp_path / "injongo/eng/train.jsonl", rows)
    task = known_tasks(load_experiment({}))["injongo-eng"]
    assert rows_of_task(task, "train", Runtime(data_dir=tmp_path)) == READ


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ({"oos_val": [["eh", "oos"]], "val": PAIRS}, {"key": "val"}),
        ({"val": [{"text": text, "label": label} for text, label in PAIRS]}, {"key": "val"}),
        (PAIRS, {}),
        ([[7, label, text] for text, label in PAIRS], {"columns": {"text": 3, "label": 2}}),
    ],
)
def test_json_rows_may_be_lists_and_stand_under_a_key(tmp_path, content, settings):
    assert rows_in(write(tmp_path / "a.json", content), **settings) == ("classification", READ)


@pytest.mark.parametrize(
    ("content", "key", "message"),
    [
        ({"train": PAIRS, "val": PAIRS}, None, "train, val. Name one with `key`"),
        ({"train": PAIRS}, "trian", "no key 'trian', did you mean 'train'"),
        ({"train": 3}, "train", "'train' does not hold a list"),
        (PAIRS, "train", "`key` is for a JSON object"),
        ({"train": [*PAIRS, ["alone"]]}, "train", "train, row 4: a list of 1 where 2"),
        ({"train": [*PAIRS, ["a", "b", "c"]]}, "train", "train, row 4: a list of 3 where 2"),
        ({"train": [*PAIRS, [["a"], "b"]]}, "train", "train, row 4: a sentence must be text"),
    ],
)
def test_an_error_in_keyed_json_names_its_place(tmp_path, content, key, message):
    with pytest.raises(UserError, match=f"a.json.*{message}"):
        rows_in(write(tmp_path / "a.json", content), key=key, kind="classification")


@pytest.mark.parametrize(
    "texts", [TEXTS, TEXTS.strip(), f"{TEXTS}\n\n", "\ufeff" + TEXTS.replace("\n", "\r\n")]
)
def test_texts_and_labels_are_joined_line_by_line(tmp_path, texts):
    assert rows_of_task(two_files(tmp_path, texts), "train", Runtime(cache=tmp_path)) == READ


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (f"{TEXTS}more\n", LABELS, "seq.in, line 4: .*label has only 3 lines"),
        (TEXTS, f"label\n{LABELS}", "label, line 4: .*seq.in has only 3 lines"),
        ("\n", LABELS, "seq.in is empty"),
        (f"\n{TEXTS}hi\n", f"\n{LABELS}alrm\n", r"seq.in\+label.jsonl, line 5: unknown label"),
    ],
)
def test_an_error_in_two_files_names_the_file_and_line(tmp_path, texts, labels, message):
    task = two_files(tmp_path, texts, labels, labels=["alarm", "music"])
    with pytest.raises(UserError, match=message):
        rows_of_task(task, "train", Runtime(cache=tmp_path))


def test_data_check_takes_a_label_file(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("METALEARN_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    two_files(tmp_path)
    app(["data", "check", "seq.in", "label_file=label"], standalone_mode=False)
    assert "3 usable rows of classification: 2 alarm, 1 music" in capsys.readouterr().out


def test_a_change_to_the_label_file_is_noticed(tmp_path, tiny):
    task, runtime = two_files(tmp_path), Runtime(cache=tmp_path / "cache")
    model = find_model(str(tiny()), runtime.cache)

    def prepared():
        return TaskTokeniser(runtime).task_data("a", task, ["train"], model, load_experiment({}))

    before = prepared()
    inputs = DataInputs(runtime, look_only=False).of(task, before)
    write(tmp_path / "label", "alarm\nmusic\nmusic\n")
    assert [one.name for one in inputs if one.has_changed()] == [str(tmp_path / "label")]
    assert prepared().identity() != before.identity()


def test_both_layouts_are_downloaded_and_trained_on(tmp_path, server, base):
    for name, content in {"seq.in": TEXTS, "label": LABELS, "a.json": {"val": PAIRS}}.items():
        write(tmp_path / "served" / name, content)
    task = {
        "kind": "classification",
        "train": {"url": f"{server[0]}/seq.in", "label_file": f"{server[0]}/label?token=hunter2"},
        "test": {"url": f"{server[0]}/a.json", "key": "val"},
    }
    metalearn.run(base | {"tasks": {"a": task}, "target": "a", "finetune": {"steps": 1}})
    stored = [path.read_bytes() for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert any(b"label_file" in content for content in stored)
    assert not any(b"hunter2" in content for content in stored)


def test_key_and_label_file_are_stored_only_where_they_are_set():
    """So they change no key that an earlier version made from a task."""
    task = Task(train=Source(path="a.csv"))
    assert not {"key", "label_file"} & {*task.model_dump(), *task.train[0].model_dump()}
    task = Task(key="val", train={"path": "a", "label_file": "b"})
    assert Task.model_validate_json(without_credentials(task).model_dump_json()) == task


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("sib-pes_Arab", [701, 99, 204]),
        ("nusax-bbc", [500, 100, 400]),
        ("injongo-eng", [1779, 0, 622]),
        ("afrisenti-kin", [3302, 827, 1026]),
        ("banking77", [10003, 0, 3080]),
        ("clinc150", [15000, 3000, 4500]),
        ("hwu64", [8954, 1076, 1076]),
        ("americasnli-oto", [222, 0, 748]),
    ],
)
def test_the_public_files_have_their_published_sizes(real_data, tmp_path, name, counts):
    task = known_tasks(load_experiment({}))[name]
    if not (real_data / task.test[0].stand_in).exists():
        pytest.skip(f"{real_data} has no {name}")
    runtime = Runtime(cache=tmp_path, data_dir=real_data)
    assert [len(rows_of_task(task, split, runtime)) for split in LABELLED_SPLITS] == counts
