import runpy

import pytest

from metalearn.config.documents import EXPERIMENTS, SOURCES
from metalearn.config.experiment import known_tasks, load_experiment
from metalearn.config.overrides import parse_overrides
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
