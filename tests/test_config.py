import re
import runpy
from pathlib import Path

import pytest

from metalearn.cluster.sweep import Sweep
from metalearn.config.cells import select
from metalearn.config.documents import EXPERIMENTS, SOURCES, read_document
from metalearn.config.experiment import known_tasks, load_experiment
from metalearn.config.grid import Grid, load_grid
from metalearn.config.overrides import parse_overrides
from metalearn.config.profile import load_profile
from metalearn.errors import UserError
from metalearn.training.recipe import recipes
from tests.helpers import ROOT


def test_overrides_read_yaml_and_what_wandb_agent_writes():
    arguments = [
        "--a=False",
        "--b=None",
        "c=1e-05",
        "--d=['sw', 'no']",
        "e.f=no",
        "g=[x, y]",
        "h=a=b",
    ]
    expected = {
        "a": False,
        "b": None,
        "c": 1e-5,
        "d": ["sw", "no"],
        "e.f": "no",
        "g": ["x", "y"],
        "h": "a=b",
    }
    assert parse_overrides(arguments) == expected
    with pytest.raises(UserError, match="name=value"):
        parse_overrides(["--shot"])


def test_a_file_is_yaml_1_2_with_paths_relative_to_itself(tmp_path):
    path = tmp_path / "زبان" / "run.yaml"
    path.parent.mkdir()
    text = "extends: reptile\ntasks:\n  mine: {language: no, train: a.tsv}\ntrain.lr: 2e-5\n"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    experiment = load_experiment(path, {"tasks.mine.dev": "b.tsv"})
    task = experiment.tasks["mine"]
    assert (task.language, experiment.train["lr"], experiment.train["method"]) == (
        "no",
        2e-5,
        "reptile",
    )
    assert (task.train[0].path, task.dev[0].path) == (path.parent / "a.tsv", path.cwd() / "b.tsv")


def test_a_length_displaces_one_in_the_other_unit():
    (recipe,) = recipes(load_experiment("farstail", {"finetune.steps": 7}), "test")
    assert (recipe.settings["steps"], recipe.settings["epochs"]) == (7, None)
    with pytest.raises(UserError, match="not both"):
        recipes(load_experiment("farstail", {"finetune.steps": 7, "finetune.epochs": 1}), "test")


def test_a_setting_of_another_method_changes_nothing():
    plain, crossed = (
        recipes(load_experiment("transfer", changes), "test") for changes in ({}, {"train.shot": 4})
    )
    assert plain == crossed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sed: 1", r"run.yaml: unknown setting 'sed', did you mean 'seed'"),
        ("tasks: {x: {train: {pth: a}}}", r"'tasks.x.train.0.pth', did you mean 'path'"),
        ("parallel: {zero: 4}", r"parallel.zero=4: Input should be 1, 2 or 3"),
        ("seed: 1\nseed: 2", r"line 2: found duplicate key"),
        ("seed: 1\ntrain: [a\n", r"run.yaml, line 3"),
        ("seed: 2024-13-45", "seed='2024-13-45'"),
        ("seed: !!int x", "seed='x'"),
        ("model: !!binary a", "line 1: the tag"),
        ("model: {{a}}", "line 1: a name cannot be"),
        ("score: &a [*a]", "nested hundreds"),
        ('out: "\\UFFFFFFFF"', "run.yaml"),
        ("%YAML 1.9\n---\nseed: 1", "run.yaml"),
        ("out: ~no such user", "in no user's home"),
        ("- a", "expected settings"),
        ("extends: run.yaml", "extends itself"),
        ("tasks: {../x: {}}", "should match pattern"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_experiment(tmp_path / "run.yaml")


@pytest.mark.parametrize("name", sorted(path.stem for path in EXPERIMENTS.glob("*.yaml")))
def test_built_in_experiments_are_valid(name):
    assert recipes(load_experiment(name), name)


@pytest.mark.parametrize("name", sorted(path.stem for path in SOURCES.glob("*.yaml")))
def test_no_built_in_task_is_scored_on_what_it_trains_on(name):
    for task in known_tasks(load_experiment({"sources": name})).values():
        assert task.train or task.test
        assert not [source for source in task.train if source in task.dev + task.test]
        assert all(source.revision for source in task.train + task.dev + task.test if source.hub)


def test_the_settings_page_is_up_to_date():
    writer = runpy.run_path(str(ROOT / "docs" / "write_settings.py"))
    assert writer["PAGE"].read_text(encoding="utf-8") == writer["page"](), "run `make docs`"


TEXTS = [
    *("x #a", "#a", "a: b", "- a", "[old] runs", "{a}", "*a", "&a b", "!a", "%a", "@a", "| a"),
    *("2024-13-45", "2024-01-02", "007", "1.10", "1e5", "0x_", "1_0", "true", "=", "<<", "---"),
    *("None", "null", "'a' or 'b'", '"a', "a  b ", "a\nb", "😀"),
]


@pytest.mark.parametrize("text", TEXTS)
def test_an_override_of_a_text_setting_arrives_as_it_was_typed(text):
    grid = load_grid("farstail", parse_overrides([f"out={text}", f"--note={text}"]))
    assert (grid.runtime.out, grid.settings.note) == (Path.cwd() / text, text)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("tasks.a.train=x #a.tsv", "x #a.tsv"),
        ("tasks.a.train=https://localhost/a?b=c #d", "https://localhost/a?b=c #d"),
        ("tasks.a.dev=null", None),
        ("tasks.a.labels=[None, true, 01, 2024-01-02]", ["None", "true", "01", "2024-01-02"]),
        ("labels={0: 1.0, true: null}", {"0": "1.0", "true": None}),
        ("columns={text: 2, label: 1.50}", {"text": 2, "label": "1.50"}),
        ("target=None", None),
        ("target=2024", "2024"),
        ('out="a #b"', "a #b"),
        ("axes.model=[1.10, 1.1]", ["1.10", "1.1"]),
        ("max_rows.train=010", 10),
        ("train.lr=1e-5 #a", "1e-5 #a"),
        ("train=[{tasks: [01], lr: 1e-5}]", [{"tasks": ["01"], "lr": 1e-5}]),
    ],
)
def test_an_override_is_read_by_the_type_of_its_setting(argument, value):
    assert repr(*parse_overrides([argument]).values()) == repr(value)


@pytest.mark.parametrize(
    "argument", ["score=[a] #b", "score=[a #b]", "score=[!x a]", "train={{a}}"]
)
def test_a_bad_list_is_refused_and_not_cut(argument):
    with pytest.raises(UserError, match=re.escape(argument)):
        parse_overrides([argument])


@pytest.mark.parametrize(
    "text",
    ["2024-13-45", "2024-01-02", "007", "1.10", "12e345", "0x_", "true", "=", "9" * 5000],
    ids=lambda text: text[:10],
)
def test_text_in_grid_profile_and_sweep_files_stays_as_it_was_written(tmp_path, text):
    short = text[:50]
    (tmp_path / "grid.yaml").write_text(
        f"note: {text}\nout: {short}\ntarget: {short}\nfinetune: {{}}\n"
        f"tasks: {{a: {{labels: [{short}, b], train: {{hub: a, split: b, revision: {text}}}}}}}\n"
        f"rows: [{{name: {short}, axes: {{model: [{short}], variant: {{{short}: {{}}}}}}}}]\n"
    )
    grid = load_grid(tmp_path / "grid.yaml")
    (cell,) = grid.cells()
    (experiment,) = cell.experiments
    task = experiment.tasks["a"]
    assert (grid.settings.note, task.train[0].revision) == (text, text)
    assert (experiment.out, experiment.target, task.labels) == (
        tmp_path / short,
        short,
        [short, "b"],
    )
    assert cell.labels == dict.fromkeys(["row", "model", "variant"], short)

    (tmp_path / "site.yaml").write_text(f"account: {text}\nsettings: {{wandb.project: {text}}}")
    profile = load_profile(tmp_path / "site.yaml")
    assert (profile.account, profile.settings["wandb"]["project"]) == (text, text)

    (tmp_path / "sweep.yaml").write_text(
        f"name: {text}\nparameters: {{model: {{values: [{text}]}}, seed: {{value: 1}}}}"
    )
    parameters = {"model": {"values": [text]}, "seed": {"value": 1}}
    assert read_document(tmp_path / "sweep.yaml") == {"name": text, "parameters": parameters}


def test_a_sweeps_trial_gets_its_fixed_settings_unchanged(tmp_path):
    folder = tmp_path / "😀 #1"
    sweep = Sweep("reptile", [f"out={folder}", "wandb.project=007"], None, [])
    given = parse_overrides(sweep.document["command"][5:-1])
    assert (given["out"], given["wandb"]) == (str(folder), {"project": "007"})


def overridden(document, *arguments):
    settings = {"target": "nli-fa", "train": {"method": "reptile", "tasks": ["nli-en"]}} | document
    return Grid("grid", settings, Path.cwd(), parse_overrides(arguments), None).cells()


RATES = {"train.lr": [0.1, 0.2]}


@pytest.mark.parametrize(
    ("axes", "arguments", "names"),
    [
        (RATES, "train.lr=0.3", ["train.lr=0.3"]),
        (RATES, "train.lr=0.2", ["train.lr=0.2"]),
        (RATES, "train={lr: 0.3}", ["train.lr=0.3"]),
        (RATES, "train=[{tasks: [nli-en],lr: 0.3}]", ["train.lr=0.3"]),
        (RATES, "train.warmup=0.1", ["train.lr=0.1", "train.lr=0.2"]),
        (RATES, "axes.train.lr=[0.4,0.5]", ["train.lr=0.4", "train.lr=0.5"]),
        (RATES, "train=null;evaluate.draws=1", ["grid"]),
        (RATES | {"shot": [1, 2]}, "train.shot=4", ["train.lr=0.1 shot=4", "train.lr=0.2 shot=4"]),
        ({"train.epochs": [1, 2]}, "train.steps=3", ["grid"]),
        ({"method": ["supervised", "reptile"]}, "train.method=protonet", ["method=protonet"]),
        ({"languages": [["en"], ["de"]]}, "train.tasks=nli-es,nli-fr", ["languages=es+fr"]),
        ({"finetune": ["none", "supervised"]}, "finetune=null", ["finetune=none"]),
        (
            {"finetune": ["none", "supervised"], "shot": [1, 2]},
            "train.shot=4",
            ["finetune=none shot=4", "finetune=supervised shot=4"],
        ),
        (
            {"finetune": ["none", "supervised"]},
            "finetune.method=protonet",
            ["finetune=none", "finetune=protonet"],
        ),
        (
            {"finetune": ["supervised"], "method": ["supervised"], "shot": [1, 2]},
            "finetune=null",
            [f"finetune=none method=supervised shot={shot}" for shot in (1, 2)],
        ),
        (
            {"finetune": ["protonet"], "shot": [1, 2]},
            "train.shot=2",
            ["finetune=protonet shot=1 (train.shot overridden)", "finetune=protonet shot=2"],
        ),
        (
            {"pace": {"slow": {"train.lr": 0.1}, "fast": {"train.lr": 0.2}}},
            "train.lr=0.2",
            ["pace=slow (train.lr overridden)", "pace=fast"],
        ),
    ],
)
def test_labels_say_what_a_cell_runs_when_an_axis_is_overridden(axes, arguments, names):
    cells = overridden({"axes": axes}, *arguments.split(";"))
    assert [cell.name for cell in cells] == names


def test_labels_say_what_a_cell_runs_when_a_later_axis_sets_the_same_setting():
    axes = {"train.lr": [0.1, 0.2], "recipe": {"usual": {}, "gentle": {"train.lr": 0.01}}}
    assert [cell.name for cell in overridden({"axes": axes})] == [
        "train.lr=0.1 recipe=usual",
        "train.lr=0.01 recipe=gentle",
        "train.lr=0.2 recipe=usual",
    ]


def test_an_overridden_seed_counts_once():
    (cell,) = overridden({"axes": {"seed": [0, 1, 2]}}, "seed=5")
    assert [experiment.seed for experiment in cell.experiments] == [5]


def test_a_row_is_marked_when_what_sets_it_apart_is_overridden():
    rows = [
        {"name": "large", "settings": {"model": "a/large", "train.epochs": 1}},
        {"name": "base", "settings": {"train.epochs": 1}},
    ]
    grid = {"model": "a/base", "rows": rows, "baseline": "base"}
    assert [cell.name for cell in overridden(grid, "train.steps=2")] == ["large", "base"]
    large, base = cells = overridden(grid, "model=a/tiny")
    assert (large.name, base.name) == ("large (model overridden)", "base (model overridden)")
    assert (large.baseline, select(cells, ["row=large"])) == (base.name, [large])


def test_an_overridden_axis_keeps_only_the_published_figures_of_its_value():
    for shot, figures in ((4, [70.96, 87.17, 86.00]), (5, [None] * 3)):
        cells = load_grid("paper", {"train.shot": shot}).cells()
        cells = select(cells, ["row=Reptile", "languages=en"])
        assert [(cell.labels["shot"], cell.published) for cell in cells] == [
            (str(shot), figure) for figure in figures
        ]
