import os
import subprocess
import sys
from pathlib import Path

import pytest

import metalearn
from tests.helpers import COMMAND, cli, cli_json, write_config
from tests.tiny import SAMPLE

HEAVY = {"torch", "transformers", "deepspeed", "datasets", "submitit", "wandb"}


def imported(*arguments):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *map(str, arguments)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {
        line.rpartition("|")[2].strip().partition(".")[0] for line in report.splitlines()
    } & HEAVY


def test_heavy_libraries_load_only_where_they_are_used(base, tmp_path):
    assert imported("--help") == imported("data", "check", SAMPLE / "fa.dev.tsv") == set()
    config = write_config(tmp_path / "run.yaml", base | {"finetune": {"steps": 1}})
    cli("data", "fetch", config)  # tokenising needs transformers, and a filled cache does not
    assert imported("data", "fetch", config) == set()
    assert imported("run", config) == {"torch", "transformers"}


def test_data_check(tmp_path):
    (tmp_path / "a.csv").write_text("premise,hypothesis,label\na,b,0\na,b,2\na,b,\n")
    refused = cli("data", "check", tmp_path / "a.csv", check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert refused.stderr.startswith(f"error: {tmp_path / 'a.csv'}, line 2: unknown label '0'")
    report = cli_json(
        "data", "check", tmp_path / "a.csv", "--labels=[neutral, entailment, contradiction]"
    )
    assert (report["rows"], report["skipped"]) == (2, 1)
    assert report["labels"] == {"entailment": 0, "neutral": 1, "contradiction": 1}


def test_text_is_printed_whatever_the_locale():
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert not cli("data", "check", SAMPLE / "fa.dev.tsv", env=ascii_only).stdout.isascii()


def test_data_fetch_lists_every_file():
    files = cli_json("data", "fetch", "sources=demo")["files"]
    assert {Path(file["path"]).name for file in files} == {
        path.name for path in SAMPLE.glob("*.*.*")
    }


@pytest.mark.parametrize(
    ("workload", "pairs"), [("reptile", 48), ("protonet", 72), ("finetune", 32), ("evaluate", 150)]
)
def test_bench_does_the_stated_work(tiny, command, workload, pairs):
    data = ["sources=demo", f"tasks.nli-en.train={SAMPLE / 'en.train.tsv'}"]
    figures = command("bench", workload, "--shot", 2, "--steps", 1, "--model", tiny(), *data)
    assert figures["pairs_per_step"] == pairs
    assert figures["seconds_per_step"] > 0 and figures["peak_rss_gib"] > 0


def test_bench_with_lora_does_the_same_work(tiny, command):
    data = ["sources=demo", f"tasks.nli-en.train={SAMPLE / 'en.train.tsv'}", f"model={tiny()}"]
    full, lora = (command("bench", "reptile", *more, *data) for more in ([], ["--lora", 4]))
    assert (full["lora"], lora["lora"]) == (None, 4)
    assert lora["tokens_per_step"] == full["tokens_per_step"]


def test_copied_configs_work_and_are_never_overwritten(tmp_path):
    copies = cli_json("configs", tmp_path / "mine")
    grid, profile = f"{copies['configs']}/grids/demo.yaml", f"{copies['slurm']}/site.yaml"
    assert cli_json("grid", grid, "--cluster", profile, "--dry-run", cwd=tmp_path)["cells"] > 1
    assert "would be overwritten" in cli("configs", tmp_path / "mine", check=False).stderr


def test_test_rows_that_were_trained_on_are_counted_in_the_result_and_the_report(base, tmp_path):
    rows = (SAMPLE / "fa.test.tsv").read_text(encoding="utf-8").splitlines(True)
    (tmp_path / "leaky.tsv").write_text("".join(rows[:4]).replace(" ", "  "), encoding="utf-8")
    stages = {"train": {"tasks": ["leaky"], "steps": 1}, "finetune": {"steps": 1}}
    config = write_config(
        tmp_path / "leak.yaml", base | stages | {"tasks": {"leaky": {"train": "leaky.tsv"}}}
    )
    assert "3 of nli-fa's test rows are also in the training data" in cli("grid", config).stderr
    assert [stage["test_rows_in_training"] for stage in cli_json("run", config)["stages"]] == [
        {"nli-fa": 3}
    ] * 2
    assert (
        "up to 3 test rows are also in the training data"
        in cli("report", config, "--rows=0").stdout
    )


@pytest.mark.parametrize(("copied", "zero_shot"), [(1, True), (30, False)])
def test_target_rows_under_another_name_are_not_zero_shot(base, tmp_path, copied, zero_shot):
    english, persian = (
        (SAMPLE / f"{code}.train.tsv").read_bytes().splitlines(True) for code in ("en", "fa")
    )
    (tmp_path / "mixed.tsv").write_bytes(b"".join(english + persian[1 : 1 + copied]))
    tasks = {"mixed": {"language": "en", "train": "mixed.tsv"}}
    config = write_config(
        tmp_path / "mix.yaml", base | {"tasks": tasks, "train": {"tasks": ["mixed"], "steps": 0}}
    )
    assert metalearn.run(config)["stages"][0]["zero_shot"] == zero_shot
    assert f"mixed holds {copied} rows of nli-fa" in cli("grid", config).stderr
    assert ("zero-shot" in Path(base["out"], "grids/mix/results.md").read_text()) == zero_shot
