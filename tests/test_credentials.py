"""A URL's credentials are never stored or shown, and the stored URL still means the same file."""

import logging
from contextlib import contextmanager
from pathlib import Path

import pytest

import metalearn
from metalearn.cluster.sweep import Sweep
from metalearn.credentials import redact, redact_url
from metalearn.errors import UserError
from metalearn.runs.manifest import Manifest
from metalearn.tracking.runs import TrackedRun
from tests import local_jobs
from tests.helpers import write_config
from tests.test_inputs import QUICK, drop_last_row
from tests.test_runs import names

jobs_in_process = local_jobs.jobs_in_process


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("https://me:pw@host:8/a@1/b.tsv", "https://REDACTED@host:8/a@1/b.tsv"),
        ("https://me:p/w#?@host/b.tsv", "https://REDACTED@host/b.tsv"),
        ("https://ghp_abc@host/b.tsv", "https://REDACTED@host/b.tsv"),
        ("https://host/b?part=2&api_key=x", "https://host/b?part=2&api_key=REDACTED"),
        ("https://host/b?X-Amz-Signature=ab", "https://host/b?X-Amz-Signature=REDACTED"),
        ("https://host/b?sv=2024&sig=a%2B", "https://host/b?sv=2024&sig=REDACTED"),
        ("https://host/b?k=9f86d081884c7d65", "https://host/b?k=REDACTED"),
        ("https://host/b?9f86d081884c7d65", "https://host/b?REDACTED"),
        ("https://host/uc?export=download&id=1A2b3C4d5E6f7G8h", None),
        ("http://[::1]:80/a@1/b.tsv?raw", None),
    ],
)
def test_what_counts_as_a_credential(url, stored):
    assert redact_url(url) == redact_url(stored or url) == (stored or url)
    assert redact(f"bad value ('{url}'), see") == f"bad value ('{stored or url}'), see"


def test_an_axis_of_urls_leaves_no_credentials_anywhere(
    base, tmp_path, server, command, caplog, monkeypatch, jobs_in_process
):
    # What W&B is sent is made from these records and from the tables.
    monkeypatch.setattr("metalearn.tracking.runs._tracked", saved)
    caplog.set_level(logging.INFO)
    host = server[0].replace("//", "//me:hunter2@")
    urls = [f"{host}/en.dev.tsv?part=1&sig=hunter{number}" for number in (3, 4)]
    axis = "tasks.nli-fa.train"
    settings = {
        "axes": {axis: urls},
        "baseline": f"{axis}={urls[0]}",
        "note": f"From {urls[0]}.",
        "cache": str(tmp_path / "cache"),
        "wandb": {"mode": "offline"},
    }
    config = write_config(tmp_path / "g.yaml", base | QUICK | settings)
    shown = [command("grid", config), command("status", config)]
    shown.append(command("report", config, "--rows=0"))
    for overrides in ({"axes": {axis: [f"{host}/gone?token=hunter5"]}}, {"seed": urls[0]}):
        with pytest.raises(UserError, match="REDACTED") as refusal:
            metalearn.grid(config, overrides | {"baseline": None})
        shown.append(refusal.value)

    first, second = Manifest.load(Path(base["out"]), "g").cells
    assert first.name.endswith("/en.dev.tsv?part=1&sig=REDACTED")
    assert (second.name, second.baseline) == (f"{first.name} (2)", first.name)
    assert "/en.dev.tsv?part=1&sig=hunter4" in server[1]
    assert TrackedRun.load(Path(base["out"], "wandb", "summary-g"))
    assert "hunter" not in f"{shown} {caplog.text}"
    for path in (path for path in tmp_path.rglob("*") if path != config):
        assert "hunter" not in path.name
        assert not path.is_file() or b"hunter" not in path.read_bytes(), path


@contextmanager
def saved(run):
    run.save()
    yield


def test_a_sweep_does_not_send_credentials_to_the_server(tmp_path):
    sweep = {
        "command": ["metalearn", "run", "farstail", "${args}"],
        "parameters": {"tasks.nli-fa.train": {"values": ["http://me:hunter2@127.0.0.1/a.tsv"]}},
    }
    with pytest.raises(UserError, match="has credentials, which W&B would store"):
        Sweep(str(write_config(tmp_path / "s.yaml", sweep)), [], None, [])


@pytest.mark.parametrize("query", ["part=2", "part=2&token=hunter2"])
def test_a_stages_config_gives_its_very_data_or_none(base, tmp_path, server, query):
    tasks = {"nli-fa": {"train": f"{server[0]}/en.dev.tsv?{query}"}}
    (stage,) = metalearn.run(base | QUICK | {"tasks": tasks, "cache": tmp_path / "a"})["stages"]
    config = Path(stage["dir"], "config.yaml")
    assert names(config, {"cache": tmp_path / "a"}) == [stage["name"]]
    if "token" in query:
        with pytest.raises(UserError, match="Write them in place of REDACTED"):
            names(config, {"cache": tmp_path / "b"})
    else:
        assert names(config, {"cache": tmp_path / "b"}) == [stage["name"]]
        drop_last_row(tmp_path / "served" / "en.dev.tsv")
        with pytest.raises(UserError, match="not the expected"):
            names(config, {"cache": tmp_path / "c"})
    assert set(server[1]) == {f"/en.dev.tsv?{query}"}
