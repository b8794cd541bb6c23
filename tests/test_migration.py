"""A folder of runs that the first release, commit 2a3e4c2, wrote under Python 3.11 and torch 2.13.

The archive has a tiny model and three experiments on the synthetic sample, with the token cache
left out. `nli` is a grid with two targets, whose first stages' models were pruned. `drop` held a
test set's passages out of training. `half-done` stopped in step 6, and was also scored on a QA
task. Beside them are what that release's `status` said, and `half-done`'s undisturbed metrics.
"""

import itertools
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest

import metalearn
from metalearn import files
from metalearn.cli import app
from metalearn.cluster.local import LocalRunner
from metalearn.engine.loop import Loop
from metalearn.runs.folders import StageFolder
from metalearn.runs.migration import migrate
from tests.helpers import cli_json, json_lines, metrics, starts
from tests.tiny import SAMPLE
from tests.wandb_server import WandbServer

ARCHIVE = Path(__file__).with_name("released-2a3e4c2.tar.xz")


def unpack(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder)
    return folder / "runs"


@pytest.fixture
def untouched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack(tmp_path)


@pytest.fixture
def out(untouched):
    """After the changelog's upgrade step, which states the default that these experiments took."""
    for path in Path().glob("*.yaml"):
        settings = json.loads(path.read_text())
        for section in {"train", "finetune"} & settings.keys():
            settings[section]["warmup"] = 0
        path.write_text(json.dumps(settings))
    return untouched


def as_released(cells):
    """Without the field that `status` has gained."""
    return [{key: value for key, value in cell.items() if key != "saw"} for cell in cells]


@pytest.mark.parametrize("grid", ["nli", "drop"])
def test_status_and_the_report_give_the_same_figures(untouched, command, grid):
    before, after = json.loads(Path(f"{grid}.status.json").read_text()), command("status", grid)
    assert (as_released(after["cells"]), after["stages"]) == (before["cells"], before["stages"])
    assert after["cells"][0]["saw"] == "nothing"
    assert command("status")["grid"] == "drop", "the latest grid is still the latest"
    report = command("report", grid)
    assert f"{before['cells'][0]['test']:.2f}" in Path(report["md"]).read_text(encoding="utf-8")
    assert len(metalearn.results(grid)) == {"nli": 6, "drop": 1}[grid]


@pytest.mark.parametrize("grid", ["nli", "drop"])
def test_launching_the_same_grid_trains_and_evaluates_nothing(out, command, monkeypatch, grid):
    monkeypatch.setattr(LocalRunner, "run", lambda *_: pytest.fail("a job was started"))
    summary = metalearn.grid(f"{grid}.yaml")
    assert (summary["to_run"], summary["evaluations_to_run"]) == (0, 0)
    assert (
        as_released(command("status", grid)["cells"])
        == json.loads(Path(f"{grid}.status.json").read_text())["cells"]
    )


def test_its_models_predict_and_take_new_evaluations(out, monkeypatch):
    monkeypatch.setattr(Loop, "run", lambda *_: pytest.fail("a stage was trained again"))
    asked = {"target": "nli-fa", "evaluate": {"tasks": ["nli-fr"], "shots": [0, 2], "draws": 1}}
    settings = json.loads(Path("nli.yaml").read_text()) | asked | {"wandb": {"mode": "disabled"}}
    del settings["axes"], settings["keep_models"]
    result = metalearn.run(settings)
    assert [stage["reused"] for stage in result["stages"]] == [True, True]
    assert [one["reused"] for one in result["evaluations"] if one["task"] == "nli-fr"] == [
        False
    ] * 2

    folder = Path(result["stages"][1]["dir"])
    stored = {
        one["row"]: one["prediction"]
        for one in json_lines(folder / "predictions/nli-fa.test.jsonl")
    }
    predicted = metalearn.Predictor(folder, "fp32").predict(SAMPLE / "fa.test.tsv")
    assert {one["row"]: one["prediction"] for one in predicted}.items() >= stored.items()
    (on_it,) = metalearn.run(
        {
            "model": str(folder),
            "sources": "demo",
            "max_length": 32,
            "evaluate": {"tasks": ["nli-fa"]},
        }
    )["evaluations"]
    assert not on_it["zero_shot"]

    more = {"score": ["drop-fa"]}  # the same passages in another language hold nothing more out
    assert metalearn.run("drop.yaml", more)["stages"][0]["reused"]


def test_a_half_done_stage_resumes_to_what_that_release_would_have_given(out):
    (partial,) = out.glob("*.partial")
    (stage,) = metalearn.run("half-done.yaml")["stages"]
    assert stage["name"] == partial.stem
    assert [start["step"] for start in starts(stage)] == [0, 4]
    for ours, theirs in zip(metrics(stage), json_lines("half-done.metrics.jsonl"), strict=True):
        assert ours == pytest.approx(theirs | {"seconds": None}, abs=1e-5)
    assert not list(out.rglob("*checkpoints"))


def test_sync_sends_its_runs(out, tmp_path):
    server = WandbServer()
    folders = {
        name: str(tmp_path / name)
        for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
    }
    sent = cli_json("sync", env=os.environ | server.variables | folders)["sent"]
    server.close()
    assert len(sent) == 5 and server.named("nli summary")["summary"]["cells_done"] == 4


class Killed(BaseException):
    pass


def kill_at_write(patch, number):
    """Every write ends in `flush` and a rename. This one never gets to its rename."""
    count, flush = itertools.count(), files.flush

    def flush_or_die(path):
        if next(count) == number:
            raise Killed
        flush(path)

    patch.setattr(files, "flush", flush_or_die)


def contents(out):
    paths = (path for path in out.rglob("*") if path.is_file())
    return {path.relative_to(out): path.read_bytes() for path in paths}


def test_the_migration_may_be_killed_at_any_write(out, tmp_path):
    original = contents(out)
    migrate(out)
    whole = contents(out)
    changed = {path.name for path in original if whole[path] != original[path]}
    assert changed == {"stage.json", "result.json", "grid.json"}
    for number in itertools.count():
        shutil.rmtree(out)
        unpack(tmp_path)
        try:
            with pytest.MonkeyPatch.context() as patch:
                kill_at_write(patch, number)
                migrate(out)
            break
        except Killed:
            migrate(out)
            assert contents(out) == whole, number
    assert number > 15


@pytest.mark.parametrize("number", [0, 1])
def test_the_upgrade_of_a_checkpoint_may_be_killed_too(out, number):
    metalearn.grid("half-done.yaml", {"finetune": None}, dry_run=True)
    app(["data", "fetch", "half-done.yaml"], standalone_mode=False)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        kill_at_write(patch, number)
        metalearn.run("half-done.yaml")
    assert list(out.glob("*.partial/format-1-checkpoints"))
    assert starts(metalearn.run("half-done.yaml")["stages"][0])[1]["step"] == 4


def test_its_grids_gain_stale_marks_and_lose_credentials(out, tmp_path, command):
    path = out / "grids/drop/grid.json"
    record = json.loads(path.read_bytes())
    (cell,) = record["cells"]
    cell["labels"] = {"data": "https://me:hunter2@host/a.json"}
    path.write_text(json.dumps(record))
    path = out / cell["stages"][0] / "provenance.json"
    provenance = json.loads(path.read_bytes())
    file = next(one["train"][0] for one in provenance["files"].values() if "train" in one)
    file["path"] = file["source"] = str(shutil.copy(SAMPLE / "en.dev.tsv", tmp_path))
    path.write_text(json.dumps(provenance))
    stale = command("status", "drop")["stale"]
    assert stale == {"data=https://REDACTED@host/a.json": [file["path"]]}


def test_its_children_are_outdated_once_their_deleted_parent_is_trained_again(out):
    settings = json.loads(Path("nli.yaml").read_text())
    del settings["axes"], settings["keep_models"]
    settings |= {"target": "nli-fa", "wandb": {"mode": "disabled"}}
    child = StageFolder.find(metalearn.run(settings)["stages"][1]["dir"])
    metalearn.run(settings, {"finetune.steps": 0})
    assert child.is_outdated
