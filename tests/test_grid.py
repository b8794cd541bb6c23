"""Grid files, dry runs, batch scripts and the local runner."""

import csv
import json
import shlex
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metalearn
from metalearn.cli import app
from metalearn.cluster.arrays import arrange
from metalearn.cluster.launch import Launch
from metalearn.config.cells import select
from metalearn.config.documents import GRIDS, PROFILES
from metalearn.config.grid import Grid, load_grid
from metalearn.config.profile import Profile, load_profile
from metalearn.errors import EXIT_INTERRUPTED, UserError
from metalearn.runs.facts import recipe_facts
from metalearn.training.recipe import recipes
from tests.helpers import (
    COMMAND,
    assert_same_weights,
    cli,
    cli_json,
    starts,
    wait_for_a_step,
    weights,
    write_config,
)
from tests.test_cli import imported
lazy from metalearn.methods.protonet import ProtoNet


def grid_of(document, overrides=None):
    return Grid("grid", dict(document), Path.cwd(), overrides or {}, None)


def dry_run(grid, profile=None, **options):
    launch = Launch(grid, profile, dry_run=True, **options)
    launch.go()
    return launch


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """A machine with no data, no model and no earlier runs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("METALEARN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path


def test_the_paper_grid_has_every_published_figure_with_the_papers_settings():
    cells = load_grid("paper").cells()
    rows = Counter(cell.citation for cell in cells)
    assert len(cells) == 111
    assert set(rows) == {f"Table 2, row {n}" for n in range(3, 26)} | {
        f"Table 3, row {n}" for n in range(1, 21)
    }
    # The authors scored 1,536 pairs, which makes most of their figures multiples of 1/1536: a check
    # on our typing.
    assert (
        sum(abs(round(cell.published * 15.36) / 15.36 - cell.published) < 0.00501 for cell in cells)
        == 91
    )
    chains = {cell.name: (cell.published, recipes(cell.experiments[0], "")) for cell in cells}

    figure, (train, finetune) = chains["ProtoNet languages=en+es+de+fr shot=8 finetune=protonet"]
    assert (figure, train.trained_on) == (89.39, ["nli-de", "nli-en", "nli-es", "nli-fr"])
    assert [(stage.method, stage.settings["shot"]) for stage in (train, finetune)] == [
        ("protonet", 8)
    ] * 2
    figure, (joined,) = chains["Reptile languages=en shot=4 finetune=joined"]
    assert (figure, joined.trained_on, recipe_facts(joined).zero_shot) == (
        86.00,
        ["nli-en", "nli-fa"],
        False,
    )
    table_4 = {"epochs": 2, "lr": 1e-5, "inner_steps": 3, "way": 2, "queue": 4, "temperature": 1}
    assert joined.settings.items() >= table_4.items()
    assert sum(recipe_facts(chain[-1]).zero_shot for _, chain in chains.values()) == 4 + 16 + 12


@pytest.mark.parametrize("name", sorted(path.stem for path in GRIDS.glob("*.yaml")))
def test_a_dry_run_needs_no_data_or_model_and_writes_nothing(elsewhere, name):
    launch = dry_run(load_grid(name), load_profile("site"))
    assert len(launch.to_run) == len(launch.tree.stages) > 0
    assert all("#SBATCH --gres=gpu:" in script for script in launch.scripts)
    assert not list(elsewhere.iterdir())


def test_the_disk_estimate_counts_each_of_reptiles_adam_states(base):
    train = {"method": "reptile", "tasks": ["nli-en"], "queue": 6, "steps": 1}
    disk = dry_run(grid_of(base | {"train": train})).disk
    plain = dry_run(grid_of(base | {"train": {"tasks": ["nli-en"], "steps": 1}})).disk
    # The weights and the best weights; then the velocity and each task's variance, or two moments.
    assert disk.checkpoints / plain.checkpoints == (2 + 1 + 6) / (2 + 2)


def test_axes_cross_and_shared_stages_stand_once(elsewhere):
    axes = {
        "method": ["supervised", "reptile"],
        "shot": [1, 4],
        "finetune": ["none", "supervised"],
        "seed": [0, 1, 2],
    }
    rows = [{"name": "alone", "settings": {"train": None, "finetune": {}}}]
    document = {"target": "nli-fa", "train": {"tasks": ["nli-en"]}, "axes": axes, "rows": rows}
    launch = dry_run(grid_of(document))
    # supervised has no shot, so there are three first stages for each seed, three after them, and
    # the extra row.
    assert (len(launch.chosen), len(launch.to_run)) == (9, 3 * (3 + 3 + 1))
    narrowed = dry_run(grid_of(document), only=["method=reptile", "shot!=1"])
    assert (len(narrowed.chosen), len(narrowed.to_run)) == (2, 6)
    assert len(dry_run(grid_of(document, {"axes.seed": [7]})).to_run) == 7


def test_an_override_tunes_the_stages_that_a_cell_has_and_adds_none():
    cells = load_grid("paper", {"train.steps": 2, "finetune.steps": 3}).cells()
    (alone,) = select(cells, ["row=XLM-R"])[0].experiments
    (zero_shot,) = select(cells, ["row=Reptile", "finetune=none"])[0].experiments
    assert (alone.train, alone.finetune["steps"], zero_shot.train["steps"], zero_shot.finetune) == (
        None,
        3,
        2,
        None,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"axes": {"train.shoot": [1]}},
            "cell train.shoot=1: unknown setting 'train.shoot', did you mean 'shot'",
        ),
        ({"axes": {"shot": [1, 0]}}, "cell shot=0: train.shot=0"),
        ({"axes": {"shot": [1, 500]}}, r"an episode needs 500 \(in grid, cell shot=500\)"),
        ({"axes": {"shot": []}}, "axis shot has no values"),
        ({"axes": {"shot": 4}}, "axes.shot"),
        ({"axes": {"seed": list(range(300)), "shot": list(range(300))}}, "the limit is 20,000"),
        ({"rows": [{"name": "a", "published": {"p": [1, 2]}}]}, "1 cells and 2 figures"),
        ({"axes": {"out": ["a", "b"]}}, "the same `out`"),
    ],
)
def test_one_bad_cell_stops_the_launch_before_anything_runs(base, changes, message):
    with pytest.raises(UserError, match=message):
        Launch(grid_of(base | {"train": {"method": "reptile", "tasks": ["nli-en"]}} | changes)).go()
    assert not Path(base["out"]).exists()


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("gres", ["--gres=gpu:a100:3"]),
        ("gpus-per-node", ["--gpus-per-node=a100:3"]),
        ("gpus-per-task", ["--gpu-bind=none", "--gpus-per-task=a100:1"]),
        ("none", []),
    ],
)
def test_a_profile_becomes_sbatch_options(elsewhere, form, expected):
    site = {"account": 1234, "qos": "low", "time": "1-00:30:00", "gpus": form, "gpu_type": "a100"}
    profile = Profile(
        **site, modules=["cuda/12; rm x"], sbatch={"exclusive": True, "comment": "it's $(me)"}
    )
    (script,) = dry_run(load_grid("farstail", {"parallel.ranks": 6}), profile).scripts
    options = [shlex.split(line)[1] for line in script.splitlines() if line.startswith("#SBATCH")]
    assert [
        option for option in options if "gpu" in option.partition("=")[0] or "gres" in option
    ] == expected
    wanted = (
        "--account=1234|--qos=low|--time=1470|--nodes=2|--ntasks-per-node=3|--exclusive|"
        "--comment=it's $(me)"
    )
    assert set(wanted.split("|")) <= set(options)
    assert "module load 'cuda/12; rm x'" in script


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('partition: "a\\nrm x"', "one line"),
        ("sbatch: {nodes: 2}", "nodes is set by metalearn"),
        ("partiton: a", "did you mean 'partition'"),
    ],
)
def test_a_bad_profile_is_refused(tmp_path, text, message):
    (tmp_path / "site.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_profile(tmp_path / "site.yaml")
    assert all(load_profile(path.stem) for path in PROFILES.glob("*.yaml"))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=8),
    st.integers(1, 6),
    st.integers(1, 4),
    st.randoms(),
)
def test_arrays_keep_order_size_and_the_bound_whatever_slurm_does_first(
    children, max_jobs, max_size, random
):
    parents = {f"t{n}": None for n in range(len(children))}
    parents |= {f"f{n}.{m}": f"t{n}" for n, count in enumerate(children) for m in range(count)}
    for level in "ge":  # chains, and evaluations behind them
        parents |= {f"{level}{name}": name for name in parents if random.random() < 0.2}
    arrays = arrange(parents, {name: random.choice([1, 2]) for name in parents}, max_jobs, max_size)
    assert sorted(name for array in arrays for name in array.jobs) == sorted(parents)
    assert all(len(array.jobs) <= max_size for array in arrays)
    running, succeeded = set(), {}
    while len(succeeded) < len(parents):
        before = len(succeeded)
        for array in arrays:
            for name in (name for name in array.jobs if name not in running | succeeded.keys()):
                room = all(
                    stage in succeeded for earlier in array.after for stage in arrays[earlier].jobs
                )
                if succeeded.get(array.parent) is False:
                    succeeded[name] = False
                elif (
                    room
                    and (not array.parent or array.parent in succeeded)
                    and len(running & {*array.jobs}) < array.at_once
                ):
                    assert array.parent == parents[name]
                    running.add(name)
        assert len(running) <= max_jobs
        assert running or len(succeeded) > before, "deadlock"
        if running:
            running.remove(ended := random.choice(sorted(running)))
            succeeded[ended] = random.random() < 0.8


def test_a_local_grid_runs_what_it_can_and_reports_what_failed(base, tmp_path):
    axes = {
        "rate": {"sound": {"train.lr": 1e-3}, "=wild|one": {"train.lr": 1e30}},
        "finetune": ["none", "supervised"],
    }
    stages = {"train": {"tasks": ["nli-en"], "steps": 4}, "finetune": {"steps": 2}}
    config = write_config(
        tmp_path / "g.yaml",
        base | stages | {"axes": axes | {"seed": [0, 1]}, "keep_models": "best"},
    )
    launched = cli("grid", config, "--jobs=2", "--json", check=False)
    assert launched.returncode == 1
    assert (
        json.loads(launched.stdout).items()
        >= {"cells": 4, "stages": 8, "to_run": 8, "failed": 4}.items()
    )

    status = cli_json("status", config)
    assert status["counts"] == {"done": 4, "failed": 2, "blocked": 2}
    assert all(
        "diverged" in stage["detail"] for stage in status["stages"] if stage["state"] == "failed"
    )
    assert "diverged" in cli("logs", config).stdout
    assert imported("status", config) == set()
    assert cli_json("grid", config, "--dry-run")["to_run"] == 4

    alone = [
        metalearn.run(base | stages, {"train.lr": 1e-3, "seed": seed, "out": tmp_path / "alone"})
        for seed in (0, 1)
    ]
    results = [stage for run in alone for stage in run["stages"]]
    with Path(base["out"], "grids/g/results.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [(row["rate"], row["seeds_done"]) for row in rows] == [("sound", "2")] * 2 + [
        ("'=wild|one", "0")
    ] * 2
    assert float(rows[1]["test"]) == pytest.approx(
        sum(r["scores"]["nli-fa"]["test"]["accuracy"] for r in results[1::2]) / 2
    )
    assert r"=wild\|one" in Path(base["out"], "grids/g/results.md").read_text()

    dev = {stage["name"]: stage["scores"]["nli-fa"]["dev"]["accuracy"] for stage in results}
    kept = [path.parent for path in Path(base["out"]).glob("*/model")]
    assert max(dev[folder.name] for folder in kept) == max(dev.values())
    assert (
        len([folder for folder in kept if folder.name.startswith("train")]) == 1 <= len(kept) <= 2
    )
    for folder in kept:
        assert_same_weights(
            weights({"dir": folder}), weights({"dir": tmp_path / "alone" / folder.name})
        )


def test_a_local_grid_is_claimed_once_and_can_be_cancelled_stopped_and_carried_on(base, tmp_path):
    config = write_config(
        tmp_path / "g.yaml",
        base | {"train": {"tasks": ["nli-en"], "steps": 1500}, "finetune": {"steps": 1}},
    )

    def launch(after):
        process = subprocess.Popen([*COMMAND, "grid", config], stdout=subprocess.DEVNULL)
        wait_for_a_step(base["out"], after)
        return process

    def steps_saved():
        return int(max(Path(base["out"]).glob("*.partial/checkpoints/step-*")).name[5:])

    launcher = launch(after=0)
    assert cli_json("status", config)["counts"] == {"running": 1, "queued": 1}
    assert dry_run(load_grid(config)).to_run == []
    assert len(cli_json("cancel", config)["cancelled"]) == 2
    assert launcher.wait(60) == 1
    assert cli_json("status", config)["counts"] == {"cancelled": 2}

    launcher = launch(after=(first := steps_saved()))
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(60) == EXIT_INTERRUPTED
    second = steps_saved()
    train, _ = metalearn.run(config)["stages"]
    assert [start["step"] for start in starts(train)] == [0, first, second]


def test_debug_runs_one_cell_in_this_process(base, tmp_path, monkeypatch, capsys):
    stepped, step = [], ProtoNet.step
    monkeypatch.setattr(
        ProtoNet, "step", lambda method, number: (stepped.append(number), step(method, number))
    )
    document = {
        "train": {"tasks": ["nli-en"], "steps": 2},
        "axes": {"method": ["reptile", "protonet"]},
    }
    config = write_config(
        tmp_path / "g.yaml", base | document | {"parallel": {"ranks": 4, "shards": 2}}
    )
    app(["debug", str(config), "--only=method=protonet", "--json"], standalone_mode=False)
    assert stepped == [0, 1]
    assert Path(json.loads(capsys.readouterr().out)["stages"][0]["dir"]).is_relative_to(
        Path(base["out"], "debug")
    )


def test_doctor_checks_ranks_and_names_what_is_wrong(base, tmp_path):
    config = write_config(
        tmp_path / "run.yaml", base | {"tasks": {"nli-fa": {"train": "gone.tsv"}}, "finetune": {}}
    )
    done = cli("doctor", config, "--json", check=False)
    checks = {check["check"]: check for check in json.loads(done.stdout)["checks"]}
    assert (done.returncode, [name for name, check in checks.items() if not check["ok"]]) == (
        1,
        ["data"],
    )
    assert "gone.tsv: no such file" in checks["data"]["detail"]
    assert checks["collectives"]["detail"].startswith("2 rank(s)")
