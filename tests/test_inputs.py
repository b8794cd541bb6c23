"""A result belongs to the model, data and code that it was made from, and says when they change."""

import importlib
import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import metalearn
from metalearn.config.settings import Runtime, Source
from metalearn.data.sources import fetch, refresh
from metalearn.engine.loop import Loop
from metalearn.errors import UserError
from metalearn.methods import METHODS
from metalearn.tasks import KINDS
from tests import local_jobs
from tests.helpers import weights, write_config
from tests.test_runs import names
from tests.tiny import SAMPLE

jobs_in_process = local_jobs.jobs_in_process
pytestmark = pytest.mark.usefixtures("jobs_in_process")
QUICK = {"finetune": {"steps": 1}, "max_rows": {"dev": 9, "test": 9}}
METHOD = """
from metalearn.methods.supervised import Supervised
from my_rates import rate

FACTOR = 1


class Mine(Supervised):
    def lr(self, step):
        factor = FACTOR
        return factor * rate()


factor = "not used by the method"
"""


def replace_weights(folder):
    tensors = load_file(folder / "model.safetensors")
    changed = {name: tensor + 1 for name, tensor in tensors.items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})


def replace_tokenizer(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text(encoding="utf-8").replace("unused1", "other1"), encoding="utf-8")


def drop_last_row(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize(
    ("work", "change"),
    [
        (QUICK, replace_weights),
        (QUICK, replace_tokenizer),
        ({"evaluate": {"shots": [1], "draws": 1}}, replace_weights),
    ],
)
def test_a_model_that_changes_before_its_job_starts_is_refused(
    base, model, jobs_in_process, work, change
):
    jobs_in_process.before = lambda: change(model)
    with pytest.raises(UserError, match="did not finish"):
        metalearn.grid(base | work, {"model": model})
    assert "have changed since the launch" in jobs_in_process.errors[0]
    assert not list(Path(base["out"]).rglob("result.json"))


def test_a_model_that_changes_during_training_is_not_mixed_into_the_export(
    base, model, monkeypatch
):
    run = Loop.run
    monkeypatch.setattr(Loop, "run", lambda *given: (run(*given), replace_weights(model))[0])
    with pytest.raises(UserError, match="have changed since the launch"):
        metalearn.run(base | QUICK, {"model": model})
    assert not list(Path(base["out"]).rglob("result.json"))


@pytest.mark.parametrize("kind", ["link", "hub"])
def test_a_name_that_moves_keeps_its_launch_on_the_first_model(
    base, tiny, tmp_path, monkeypatch, jobs_in_process, command, kind
):
    repository = tmp_path / "hub" / "models--lab--tiny"
    first, second = (shutil.copytree(tiny(), repository / "snapshots" / (x * 40)) for x in "ab")
    replace_weights(second)
    (repository / "refs").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def point_to(folder):
        (repository / "refs" / "main").write_text(folder.name)
        (tmp_path / "best").unlink(missing_ok=True)
        (tmp_path / "best").symlink_to(folder)

    point_to(first)
    jobs_in_process.before = lambda: point_to(second)
    name = str(tmp_path / "best") if kind == "link" else "lab/tiny"
    summary = metalearn.grid(base | QUICK, {"model": name, "finetune.steps": 0})
    (stage,) = Path(base["out"]).glob("finetune-*")
    table = "embeddings.position_embeddings.weight"
    original = load_file(first / "model.safetensors")[table]
    assert weights({"dir": stage})[f"roberta.{table}"].equal(original)
    assert names(stage / "config.yaml") == [stage.name]
    assert command("status", summary["dir"])["stale"] == {"grid": [name]}


@pytest.mark.parametrize("origin", ["train file", "test file", "url"])
def test_changed_data_marks_its_results_until_the_next_launch(
    base, tmp_path, server, command, origin
):
    file, served = tmp_path / "served" / "en.dev.tsv", f"{server[0]}/en.dev.tsv"
    source = served if origin == "url" else str(file)
    split = "test" if origin == "test file" else "train"
    task = {"train": str(SAMPLE / "fa.train.tsv"), "test": str(SAMPLE / "fa.test.tsv")}
    tasks = {"edited": task | {split: source}, "other": task}
    settings = base | QUICK | {"tasks": tasks, "axes": {"target": list(tasks)}}
    config = write_config(tmp_path / "g.yaml", settings | {"cache": str(tmp_path / "cache")})
    metalearn.grid(config)
    file.write_bytes(file.read_bytes())
    assert command("status", config)["stale"] == {}

    drop_last_row(file)
    assert command("status", config)["stale"] == {"target=edited": [source]}
    assert list(metalearn.results(config)["stale"]) == [True, False]
    report = command("report", config, "--rows=0")
    assert "1 cell(s) are stale" in report["summary"][1] and "en.dev.tsv" in report["summary"][1]
    assert Path(report["md"]).read_text(encoding="utf-8").count("(stale)") == 1
    if split == "train":
        assert metalearn.grid(config, dry_run=True)["to_run"] == 1

    again = metalearn.grid(config)
    assert (again["to_run"], again["evaluations_to_run"]) == (int(split == "train"), 1)
    assert not metalearn.results(config)["stale"].any()


def test_a_changed_archive_is_unpacked_again_and_an_unreachable_one_is_kept(server, tmp_path):
    source, runtime = Source(url=f"{server[0]}/all.zip", member="a"), Runtime(cache=tmp_path / "c")
    for text in ("first", "second"):
        with zipfile.ZipFile(tmp_path / "served" / "all.zip", "w") as archive:
            archive.writestr("a", text)
        refresh(source, runtime)
        assert fetch(source, runtime).read_text() == text
    (tmp_path / "served" / "all.zip").unlink()
    refresh(source, runtime)
    assert fetch(source, runtime).read_text() == "second"


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    """Writes a module of the user's, and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for registry in (METHODS, KINDS):
        monkeypatch.setitem(registry, "mine", next(iter(registry.values())))
    written = set()

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        written.add(name)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for name in written:
        del sys.modules[name]


def test_a_registered_method_is_named_by_the_code_that_it_runs(base, user_module):
    def name(method=METHOD, rate="1e-3"):
        user_module("my_rates", f"def rate():\n    return {rate}\n")
        metalearn.register_method("mine", user_module("my_method", method).Mine)
        return names(base | {"finetune": {"method": "mine"}})[0]

    first = name()
    assert name(METHOD.replace("not used", "unused") + "# a comment\n") == first
    edits = [METHOD.replace("factor *", "factor /"), METHOD.replace("FACTOR = 1", "FACTOR = 2")]
    assert len({first, name(rate="2e-3"), *map(name, edits)}) == 4


def test_edited_code_marks_its_results_and_stops_a_waiting_job(
    base, tmp_path, user_module, jobs_in_process, command
):
    user_module("my_rates", "def rate():\n    return 1e-3\n")
    metalearn.register_method("mine", user_module("my_method", METHOD).Mine)
    settings = base | QUICK | {"finetune": {"method": "mine", "steps": 1}}
    folder = metalearn.grid(settings)["dir"]
    user_module("my_rates", "def rate():\n    return 2e-3\n")
    assert command("status", folder)["stale"] == {"grid": [str(tmp_path / "my_rates.py")]}

    jobs_in_process.before = lambda: user_module("my_method", METHOD)
    with pytest.raises(UserError, match="did not finish"):
        metalearn.grid(settings, {"seed": 1})
    assert "the code of my_method:Mine has changed" in jobs_in_process.errors[0]


def test_a_registered_kinds_scores_follow_its_code(base, user_module):
    def accuracy(figure):
        code = (
            "from metalearn.tasks.nli import NLI\n"
            "class Mine(NLI):\n"
            "    name = 'mine'\n"
            f"    def judge(self, *_): return {json.dumps({'accuracy': figure})}\n"
        )
        metalearn.register_task_kind(user_module("my_kind", code).Mine)
        task = {"kind": "mine", "test": SAMPLE / "en.dev.tsv"}
        result = metalearn.run(base | QUICK | {"tasks": {"t": task}, "score": ["t"]})
        return result["stages"][0]["scores"]["t"]["test"]["accuracy"]

    assert (accuracy(0.25), accuracy(0.5)) == (25, 50)
