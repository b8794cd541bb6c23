"""Grids that share an `out`: their records, the models that they keep, and their disk space."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import metalearn
from metalearn import api
from metalearn.cluster.gather import gather
from metalearn.engine.loop import Loop
from metalearn.errors import UserError
from metalearn.methods.supervised import Supervised
from metalearn.runs.folders import StageFolder
from metalearn.runs.locks import Lock
from metalearn.runs.manifest import Manifest
from metalearn.tracking.follow import MetricsReader
from tests import local_jobs
from tests.helpers import assert_same_weights, starts, weights, write_config
from tests.tiny import SAMPLE

jobs_in_process = local_jobs.jobs_in_process
pytestmark = pytest.mark.usefixtures("jobs_in_process")


@pytest.fixture
def chain(base):
    stages = {"train": {"tasks": ["nli-en"], "steps": 1}, "finetune": {"steps": 0}}
    return base | stages | {"max_rows": {"dev": 9, "test": 9}}


def models(settings):
    return {path.parent.name for path in Path(settings["out"]).glob("*/model")}


def train_to_other_weights(monkeypatch):
    """As a GPU may, with the same settings."""
    monkeypatch.setattr(Supervised, "lr", lambda *_: 0.5)


@pytest.mark.parametrize("deleted", ["model", ""])
@pytest.mark.parametrize("launch", [metalearn.grid, metalearn.run])
def test_a_parent_with_new_weights_gets_new_children(chain, monkeypatch, deleted, launch):
    parent, child = metalearn.run(chain)["stages"]
    shutil.rmtree(Path(parent["dir"], deleted))
    train_to_other_weights(monkeypatch)
    if launch is metalearn.run and deleted:  # only another child needs the parent's model
        launch(chain, {"finetune.lr": 1e-2})
    launch(chain)
    assert StageFolder.find(parent["dir"]).result().model_digest != parent["model_digest"]
    assert_same_weights(weights(child), weights(parent))  # the child takes no step


def test_another_grid_loses_the_figures_of_outdated_children(chain, monkeypatch, command):
    folder = metalearn.grid(chain, {"keep_models": "final"})["dir"]
    train_to_other_weights(monkeypatch)
    metalearn.run(chain, {"finetune.lr": 1e-2})
    status = command("status", folder)
    assert [stage["state"] for stage in status["stages"]] == ["done", "new"]
    assert "trained again" in status["stages"][1]["detail"]
    assert status["cells"][0]["test"] is None and metalearn.results(folder).empty


def test_a_parent_with_the_same_weights_keeps_its_children(chain, monkeypatch):
    metalearn.grid(chain, {"keep_models": "none"})
    trained, run = [], Loop.run
    monkeypatch.setattr(Loop, "run", lambda *given: (trained.append(1), run(*given))[1])
    more = {"rows": [{"name": "old"}, {"name": "new", "settings": {"finetune.lr": 1e-2}}]}
    more["keep_models"] = "none"
    planned = api.launch(chain | more, {}, "site", (), None, dry_run=True)
    # On SLURM, the old child's job waits for the parent too, in case its weights change.
    assert [(len(one.jobs), one.parent) for one in planned._arrays()] == [
        (1, None),
        (2, planned.to_run[0]),
    ]
    assert metalearn.grid(chain | more)["to_run"] == len(trained) == 2


def test_a_checkpoint_from_the_parents_old_weights_is_not_resumed(chain, monkeypatch):
    settings = chain | {"finetune": {"steps": 2}, "checkpoint": {"steps": 1}}
    with monkeypatch.context() as patch, pytest.raises(UserError, match="stopped"):
        step = Supervised.step

        def fail_at_the_second(method, number):
            if number:
                raise UserError("stopped")
            step(method, number)

        patch.setattr(Supervised, "step", fail_at_the_second)
        metalearn.run(settings)
    assert list(Path(chain["out"]).glob("*.partial/checkpoints/step-*"))
    shutil.rmtree(*Path(chain["out"]).glob("train-*"))
    train_to_other_weights(monkeypatch)
    assert [start["step"] for start in starts(metalearn.run(settings)["stages"][1])] == [0]


def test_wandb_is_not_sent_the_old_steps_of_a_stage_that_is_being_trained_again(chain):
    folder = StageFolder.find(metalearn.run(chain, {"finetune": None})["stages"][0]["dir"])
    shutil.rmtree(folder.model)
    lock = Lock(folder.lock)
    assert lock.try_to_take() and not list(MetricsReader(folder).new_records())
    lock.release()
    assert list(MetricsReader(folder).new_records())


def test_files_with_one_stem_have_a_record_each(chain, tmp_path, command):
    files = []
    for seed in range(3):
        (tmp_path / str(seed)).mkdir()
        settings = chain | {"seed": seed, "finetune": None, "evaluate": {}}
        files.append(write_config(tmp_path / str(seed) / "g.yaml", settings))
    assert [metalearn.grid(file)["grid"] for file in (*files[:2], files[0])] == ["g", "g-2", "g"]
    with pytest.raises(UserError, match="has not been launched"):
        metalearn.results(files[2])
    metalearn.run(files[2])
    statuses = [command("status", file) for file in files]
    assert [status["grid"] for status in statuses] == ["g", "g-2", "g-3"]
    assert len({status["stages"][0]["name"] for status in statuses}) == 3
    assert not command("clean", files[0])["items"]


def test_the_kept_model_is_the_one_that_the_report_links(chain, command):
    axes = {"train.lr": [1e-3, 1e-2], "seed": [0, 1]}
    metalearn.grid(chain | {"finetune": None, "axes": axes})
    grid = Manifest.load(Path(chain["out"]), "grid")
    # The best seed of all is in the cell with the worse mean.
    for cell, figures in zip(grid.cells, [(90, 10), (55, 60)], strict=True):
        for stage, figure in zip(cell.stages, figures, strict=True):
            digest = StageFolder(grid.out, stage).result().model_digest
            (path,) = grid.out.glob(f"evaluations/{digest[:16]}/*/result.json")
            record = json.loads(path.read_bytes())
            record["scores"]["dev"]["accuracy"] = figure
            path.write_text(json.dumps(record))
    metalearn.grid(chain | {"finetune": None, "axes": axes, "keep_models": "best"})
    link = Path(command("report", grid.folder, "--rows=0")["best"])
    assert models(chain) == {link.resolve().name} == {grid.cells[1].stages[1]}
    gather(Manifest.load(grid.out, "grid"))
    assert (link / "model").exists()


def test_without_a_target_dev_set_a_fine_tuned_cell_is_best(chain, command):
    task = {"language": "fa", "train": SAMPLE / "fa.train.tsv", "test": SAMPLE / "fa.test.tsv"}
    grid = {"tasks": {"nli-fa": task}, "axes": {"finetune": ["none", "supervised"]}}
    report = command("report", metalearn.grid(chain | grid, {"keep_models": "best"})["dir"])
    assert Path(report["best"], "model").resolve(strict=True).parent.name.startswith("finetune-")
    assert "nli-fa has no dev set" in report["summary"][1]


@pytest.mark.parametrize("keep", ["all", "final", "best"])
def test_a_model_stays_while_any_grid_keeps_it_and_a_launch_restores_it(chain, tmp_path, keep):
    sparing = write_config(tmp_path / "sparing.yaml", chain | {"keep_models": "none"})
    keeping = write_config(tmp_path / "keeping.yaml", chain | {"keep_models": keep})
    metalearn.grid(sparing)
    assert not models(chain)
    assert metalearn.grid(keeping)["to_run"] == 2
    kept = models(chain)
    assert len(kept) == (1 if keep == "final" else 2)
    metalearn.grid(sparing)
    assert models(chain) == kept and metalearn.grid(keeping)["to_run"] == 0


def test_a_grid_spares_the_model_that_it_made_if_a_later_grid_keeps_it(chain, tmp_path):
    first = write_config(tmp_path / "first.yaml", chain)
    metalearn.grid(first)
    metalearn.grid(chain, {"keep_models": "final"})
    metalearn.grid(first, {"keep_models": "none"})
    assert [name.partition("-")[0] for name in models(chain)] == ["finetune"]


def size(paths):
    return sum(path.stat().st_size for path in paths if path.is_file())


@pytest.mark.parametrize("keep", ["all", "final", "best"])
def test_a_first_dry_run_says_what_the_run_takes(chain, tiny, tmp_path, keep):
    # As downloads are: in half precision, and with the head that pretrained them.
    model = shutil.copytree(tiny(), tmp_path / "model")
    tensors = load_file(model / "model.safetensors") | {"lm_head.decoder.weight": torch.ones(9999)}
    half = {name: tensor.half() for name, tensor in tensors.items()}
    save_file(half, model / "model.safetensors", {"format": "pt"})
    settings = chain | {"model": str(model), "cache": tmp_path / "cache", "keep_models": keep}
    settings |= {"max_rows": {}, "axes": {"finetune.lr": [1e-3, 1e-2]}, "finetune": {"steps": 1}}
    disk = metalearn.grid(settings, dry_run=True)["disk"]
    metalearn.grid(settings)
    out = Path(chain["out"])
    assert disk["models"] == pytest.approx(size(out.glob("*/model/*")), rel=0.05)
    assert disk["models"] + disk["results"] == pytest.approx(size(out.rglob("*")), rel=0.15)


def test_the_estimate_of_checkpoints_counts_only_the_tokens_in_use(chain, monkeypatch):
    settings = chain | {"finetune": None, "train": {"tasks": ["nli-en"], "steps": 2}}
    settings |= {"checkpoint": {"steps": 1}}
    monkeypatch.setattr(StageFolder, "tidy", lambda _: None)
    metalearn.run(settings, {"train.eval_every": 1})
    one = size(Path(chain["out"]).glob("*/checkpoints/step-*2/*"))
    estimate = metalearn.grid(settings, dry_run=True)["disk"]["checkpoints"]
    assert estimate == pytest.approx(3 * one, rel=0.1)
