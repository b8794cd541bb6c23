"""Downloads, against a loopback server, and the token cache."""

import hashlib
import shutil
import zipfile

import numpy as np
import pytest
lazy import datasets

import metalearn
from metalearn.config.experiment import load_experiment
from metalearn.config.settings import Runtime, Source
from metalearn.data import sampling, store
from metalearn.data.sources import fetch
from metalearn.errors import UserError
from metalearn.runs.prepare import Preparer
from metalearn.training.recipe import recipes
from tests.test_readers import read, rows_of
from tests.tiny import SAMPLE

CONTENT = (SAMPLE / "en.dev.tsv").read_bytes()


def test_a_url_is_downloaded_once_and_checked(server, tmp_path):
    address, requests = server
    source = Source(url=f"{address}/en.dev.tsv", sha256=hashlib.sha256(CONTENT).hexdigest())
    assert [fetch(source, Runtime(cache=tmp_path)).read_bytes() for _ in range(2)] == [CONTENT] * 2
    assert len(requests) == 1


@pytest.mark.parametrize(
    ("name", "sha256", "message"),
    [
        ("en.dev.tsv", "0" * 64, "not the expected"),
        ("gone.tsv", None, "HTTP 404"),
        ("en.dev.tsv?cut", None, "cannot"),
    ],
)
def test_a_bad_download_leaves_nothing(server, tmp_path, name, sha256, message):
    with pytest.raises(UserError, match=message):
        fetch(Source(url=f"{server[0]}/{name}", sha256=sha256), Runtime(cache=tmp_path / "cache"))
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_data_folder_stands_in_for_the_download(server, tmp_path):
    source = Source(url=f"{server[0]}/gone.tsv", stand_in="en.dev.tsv")
    assert fetch(source, Runtime(cache=tmp_path, data_dir=SAMPLE)) == SAMPLE / "en.dev.tsv"
    assert not server[1]


def test_a_urls_credentials_stay_out_of_the_run_folder(server, base, tmp_path):
    url = server[0].replace("//", "//me:hunter2@") + "/en.dev.tsv?token=hunter2"
    metalearn.run(base | {"tasks": {"nli-fa": {"train": url}}, "finetune": {"steps": 1}})
    files = [path for path in (tmp_path / "runs").rglob("*") if path.is_file()]
    assert any(b"/en.dev.tsv" in path.read_bytes() for path in files)
    assert not any(b"hunter2" in path.read_bytes() for path in files)


def test_a_data_set_of_the_datasets_library_keeps_its_own_label_order(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    rows = datasets.Dataset.from_dict(
        {"premise": ["a", "b", "c"], "hypothesis": ["x", "y", "z"], "label": [0, -1, 2]}
    )
    rows = rows.cast_column(
        "label", datasets.ClassLabel(names=["contradiction", "neutral", "entailment"])
    )
    rows.to_parquet(tmp_path / "repository" / "validation.parquet")
    examples = read(
        fetch(Source(hub=str(tmp_path / "repository"), split="validation"), Runtime(cache=tmp_path))
    )
    assert (rows_of(examples), examples.skipped.total()) == (
        [["a", "x", "contradiction"], ["c", "z", "entailment"]],
        1,
    )


def test_tokens_are_cached_by_content_and_tokenizer(base, tiny, tmp_path, monkeypatch):
    written, write_store = [], store.write_store
    monkeypatch.setattr(
        store, "write_store", lambda *arguments: (written.append(1), write_store(*arguments))
    )

    def prepare(data, model):
        settings = {
            "cache": tmp_path,
            "model": str(model),
            "tasks": {"nli-fa": {"train": data}},
            "finetune": {},
        }
        experiment = load_experiment(base | settings)
        return (
            Preparer(experiment).stage(recipes(experiment, "test")[0]).data["nli-fa"].store("train")
        )

    prepare(SAMPLE / "en.dev.tsv", tiny())
    tokens = prepare(
        shutil.copy(SAMPLE / "en.dev.tsv", tmp_path), shutil.copytree(tiny(), tmp_path / "copy")
    )
    assert len(written) == 1
    assert isinstance(tokens.arrays["ids"].base, np.memmap)
    assert prepare(SAMPLE / "en.dev.tsv", tiny("bert")).arrays["types"].any()
    assert len(written) == 2


@pytest.mark.parametrize(("temperature", "share"), [(1, 0.9), (2, 0.75), (1e6, 0.5)])
def test_tasks_are_drawn_by_temperature(temperature, share):
    drawn = sampling.draw_tasks(
        np.random.default_rng(0), {"large": 9000, "small": 1000}, 20000, temperature
    )
    assert drawn.count("large") / 20000 == pytest.approx(share, abs=0.01)


def test_assigning_balances_tokens():
    lengths = np.random.default_rng(0).integers(10, 128, 48)
    assert np.ptp(np.bincount(sampling.assign(lengths, 4), lengths)) < 20


def test_members_of_one_archive_share_its_download(server, tmp_path):
    address, requests = server
    with zipfile.ZipFile(tmp_path / "served/all.zip", "w") as archive:
        archive.writestr("set/train.json", "first")
        archive.writestr("../dev.json", "second")

    def member(name):
        return fetch(
            Source(url=f"{address}/all.zip", member=name), Runtime(cache=tmp_path / "cache")
        )

    paths = [member("set/train.json"), member("../dev.json")]
    with pytest.raises(UserError, match=r"all\.zip: There is no item named 'test\.json'"):
        member("test.json")
    assert [path.read_text() for path in paths] == ["first", "second"] and len(requests) == 1
    assert all(path.resolve().is_relative_to(tmp_path / "cache/downloads") for path in paths)


def test_a_file_with_no_download_says_where_it_belongs(tmp_path):
    with pytest.raises(UserError, match=r"drop/parallel\.de\.json has no download"):
        fetch(Source(stand_in="drop/parallel.de.json"), Runtime(data_dir=tmp_path))
