"""What a launch decides first: layouts, forecasts, room on the disk, and cells to leave out."""

import csv
import errno
import json
import os
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import metalearn
from metalearn.cli import app
from metalearn.cluster import experiment
from metalearn.cluster.attempts import Attempt
from metalearn.cluster.job import Job
from metalearn.cluster.trial_jobs import trials_for
from metalearn.config.grid import Grid, load_grid
from metalearn.config.overrides import parse_overrides
from metalearn.config.profile import Profile, load_profile
from metalearn.errors import UserError, describe
from metalearn.runs import quota
from metalearn.runs.folders import StageFolder
from metalearn.runs.grid_plan import plan_grid
from metalearn.runs.manifest import Manifest
from metalearn.runs.shapes import Encoder
from tests.helpers import AUXILIARY, ROOT, json_lines, write_config
from tests.local_jobs import jobs_in_process  # noqa: F401
from tests.test_grid import dry_run, elsewhere, grid_of  # noqa: F401

XL, XXL = "facebook/xlm-roberta-xl", "facebook/xlm-roberta-xxl"
REPTILE = {"train": {"method": "reptile", "tasks": AUXILIARY}}
KEEPING_ADAM = {"train": REPTILE["train"] | {"adam_state": "keep"}}
FINETUNE = {"finetune": {}}
EVALUATE = {"evaluate": {"shots": [8]}}
TWO_TASKS, FOUR_TASKS = (f"{ranks} ranks, tasks side by side" for ranks in (2, 4))
SHORT = {"train": {"tasks": ["nli-en"], "steps": 4}, "max_rows": {"dev": 8, "test": 8}}


def planned(document, overrides=None, **site):
    profile = Profile(**site, max_array_size=1000)
    grid = Grid("grid", {"target": "nli-fa"} | document, Path.cwd(), overrides or {}, profile)
    return dry_run(grid, profile)


def described(launch):
    return [layout.description for layout in launch.layouts.values()]


def with_train(document, **changes):
    return document | {"train": document["train"] | changes}


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count, gb):
        monkeypatch.setattr("metalearn.cluster.machine.has_gpu", lambda: True)
        monkeypatch.setattr("torch.cuda.is_available", lambda: True)
        monkeypatch.setattr("torch.cuda.device_count", lambda: count)
        card = SimpleNamespace(total_memory=gb * 1e9)
        monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: card)

    return pretend


@pytest.mark.usefixtures("elsewhere")
class TestLayouts:
    def test_the_paper_grid_is_never_sharded_at_the_default_site(self):
        site = load_profile("site").model_copy(update={"max_array_size": 1000})
        launch = dry_run(load_grid("paper", profile=site), site)
        for job, layout in launch.layouts.items():
            workload = launch.plan.models[job].workload
            assert (layout.parallel.ranks, layout.parallel.shards) == (workload.tasks, 1)
            assert not layout.recompute and not layout.host_gb

    @pytest.mark.parametrize(
        ("document", "site", "expected"),
        [
            (REPTILE | FINETUNE | EVALUATE, {}, [FOUR_TASKS, "1 rank", "1 rank"]),
            (REPTILE, {"ranks_per_node": 8}, [FOUR_TASKS]),
            (REPTILE, {"ranks_per_node": 3}, [TWO_TASKS]),
            (with_train(REPTILE, method="maml"), {}, [TWO_TASKS]),
            (with_train(REPTILE, update="serial"), {}, ["1 rank"]),
            (with_train(REPTILE, steps=10, adam_state="reset"), {}, ["1 rank"]),
            ({"finetune": {"batch_size": 1024}}, {}, ["2 ranks, ZeRO 2"]),
            ({"finetune": {"batch_size": 1024}, "kernels": "graphs"}, {}, ["1 rank"]),
            (REPTILE | FINETUNE | {"parallel.ranks": 2}, {}, [TWO_TASKS, "2 ranks, ZeRO 2"]),
            (
                REPTILE | FINETUNE | {"parallel.shards": 2},
                {},
                ["4 ranks, 2 x 2 shards, ZeRO 2", "1 rank"],
            ),
            (REPTILE, {"settings": {"parallel": {"ranks": 1}}}, ["1 rank"]),
            (REPTILE | {"model": XXL}, {"gpus": "none"}, [FOUR_TASKS]),
        ],
    )
    def test_a_job_gets_the_ranks_that_it_can_use_unless_they_are_stated(
        self, document, site, expected
    ):
        assert described(planned(document, **site, gpu_memory_gb=40)) == expected

    def test_auto_undoes_a_stated_layout(self):
        launch = planned(REPTILE | {"parallel.ranks": 1}, {"parallel.ranks": "auto"})
        assert described(launch) == [FOUR_TASKS]

    def test_a_run_on_a_cluster_leaves_its_layout_open(self, monkeypatch, base, tmp_path):
        def go(launch):
            (cell,) = launch.grid.cells()
            raise UserError(sorted(cell.experiments[0].parallel.model_fields_set))

        monkeypatch.setattr(experiment.Launch, "go", go)
        with pytest.raises(UserError, match=re.escape("['timeout_minutes', 'zero']")):
            metalearn.run(base | SHORT | {"parallel.zero": 1}, cluster="test")

    def test_the_layout_reaches_the_batch_script_and_the_job(self):
        launch = planned(FINETUNE | {"model": XXL}, gpu_memory_gb=40, memory_per_rank_gb=8)
        ((job, layout),), (script,) = launch.layouts.items(), launch.scripts
        options = {shlex.split(line)[1] for line in script.splitlines() if "#SBATCH" in line}
        assert layout.nodes > 1 and layout.host_gb > 8
        assert {f"--nodes={layout.nodes}", f"--mem={4 * layout.host_gb}G"} <= options
        runtime = Job.model_validate_json(launch._attempt(job)[0].job.read_bytes()).runtime
        assert (runtime.parallel.ranks, runtime.parallel.zero) == (4 * layout.nodes, 3)

    def test_what_a_refusal_offers_does_fit(self):
        document, site = KEEPING_ADAM | {"model": XXL}, {"gpu_memory_gb": 70, "max_nodes": 2}
        with pytest.raises(UserError, match="fits no layout") as refusal:
            planned(document, **site)
        message = str(refusal.value)
        size, nodes = re.search(r"GPUs of (\d+) GB, or max_nodes: (\d+)", message).groups()
        planned(document, **site | {"gpu_memory_gb": int(size)})
        planned(document, **site | {"max_nodes": int(nodes)})
        settings = re.findall(r"train\.\w+=\w+", message)
        assert len(settings) == 3
        for setting in settings:
            planned(document, parse_overrides([setting]), **site)

    def test_stated_ranks_run_even_if_they_seem_not_to_fit(self, caplog):
        launch = planned(FINETUNE | {"model": XXL, "parallel.ranks": 2})
        assert described(launch) == ["2 ranks, ZeRO 2"] and "may not fit" in caplog.text

    def test_an_evaluation_that_fine_tunes_needs_one_whole_gpu(self):
        asked = {"model": XL, "evaluate": {"shots": [8], "adapt": "finetune"}}
        with pytest.raises(UserError, match=r"cannot be sharded.*evaluate.finetune.frozen_layers"):
            planned(asked, gpu_memory_gb=40)

    def test_one_machine_uses_one_gpu_for_a_job_unless_it_needs_shards(self, gpus):
        gpus(4, 80)
        document = REPTILE | FINETUNE | {"target": "nli-fa"}
        assert described(dry_run(grid_of(document))) == ["1 rank", "1 rank"]
        launch = dry_run(grid_of(document | {"model": XL}))
        assert next(iter(launch.layouts.values())).parallel.shards > 1
        assert launch.manifest.at_once == 1
        gpus(1, 80)
        with pytest.raises(UserError, match=r"this machine has 1 of 80 GB.* \d GPUs"):
            dry_run(grid_of(document | {"model": XL}))
        for name in ("demo", ROOT / "configs" / "experiments" / "demo.yaml"):
            assert set(described(dry_run(load_grid(name)))) == {"1 rank"}

    def test_a_run_starts_the_ranks_that_its_model_needs(self, base, gpus, monkeypatch):
        def start(job):
            raise UserError(f"{job.runtime.parallel.ranks} ranks")

        gpus(4, 16)
        monkeypatch.setattr(experiment, "run_on_local_ranks", start)
        large = property(lambda _: Encoder.assumed("xlm-roberta-large"))
        monkeypatch.setattr("metalearn.runs.plan.PlannedModel.encoder", large)
        with pytest.raises(UserError, match=r"^[24] ranks"):
            metalearn.run(base | REPTILE)

    def test_doctor_tries_each_layout_once(self):
        rows = [
            {"name": "base", "axes": {"shot": [1, 2]}},
            {"name": "XL", "settings": {"model": XL}},
        ]
        document = KEEPING_ADAM | FINETUNE | EVALUATE | {"target": "nli-fa", "rows": rows}
        profile = Profile(gpu_memory_gb=40, max_array_size=1000)
        launch, trials = dry_run(grid_of(document), profile), trials_for(grid_of(document), profile)
        assert len(trials) < len(launch.layouts)
        tried = set()
        for trial in trials:
            settings = trial.settings | {"target": "nli-fa"}
            (layout,) = dry_run(grid_of(settings), profile).layouts.values()
            tried.add(layout.description)
        assert tried == set(described(launch)) and any("nodes" in one for one in tried)

    def test_the_documented_layouts_are_those_that_a_launch_chooses(self):
        page = (ROOT / "docs" / "layouts.md").read_text(encoding="utf-8")
        jobs = {"Reptile": REPTILE, "Fine-tuning": FINETUNE, "Evaluation": EVALUATE}
        for size, model in {"XL": XL, "XXL": XXL}.items():
            for job, document in jobs.items():
                cells = []
                for gb in (40, 80):
                    (one,) = planned(document | {"model": model}, gpu_memory_gb=gb).layouts.values()
                    cells += [one.description, f"{one.gpu_gb:.0f} / {one.host_gb or 16}"]
                assert f"| {size} | {job} | {' | '.join(cells)} |" in page


@pytest.mark.usefixtures("jobs_in_process")
def test_a_forecast_is_a_guess_until_steps_are_measured(base, tmp_path, command):
    stage = {"method": "reptile", "tasks": AUXILIARY, "shot": 2, "queue": 2, "inner_steps": 1}
    document = base | SHORT | {"train": stage | {"epochs": 0.06}, "axes": {"shot": [2, 4]}}
    grid = write_config(tmp_path / "g.yaml", document)
    command("data", "fetch", grid)
    assert command("grid", grid, "--dry-run")["forecast"]["guessed_share"] == 1

    command("grid", grid, "--only", "shot=2")
    ((name, size),) = Manifest.load(Path(base["out"]), "g").sizes.items()
    log = Path(base["out"], name, "metrics.jsonl")
    steps = json_lines(log)
    assert size.steps == len(steps)
    assert size.step_tokens == pytest.approx(sum(one["tokens"] for one in steps) / len(steps), 0.1)
    log.write_text("".join(json.dumps(one | {"seconds": 3600}) + "\n" for one in steps))

    def hours(*settings):
        other = write_config(tmp_path / "other.yaml", document | {"axes": {}, "seed": 1})
        found = command("grid", other, "train.steps=100", *settings, "--dry-run")["forecast"]
        return found["hours"], found["guessed_share"]

    assert hours() == (pytest.approx(100, rel=0.1), 0)
    assert 120 < hours("train.shot=4")[0] < 200
    assert hours("train.method=protonet")[1] == 1
    assert hours("--cluster", "site")[1] == 1, "a CPU's steps say nothing of a GPU's"

    folder = StageFolder(Path(base["out"]), name)
    (folder.path / "result.json").unlink()
    folder.path.rename(folder.partial)
    log, left = folder.partial / log.name, []
    for stopped_after in (5, 3):
        log.write_text("".join(log.read_text().splitlines(keepends=True)[:stopped_after]))
        left.append(command("status", grid)["forecast"]["hours"])
    assert left[1] - left[0] == pytest.approx(2, rel=0.1)


@pytest.mark.usefixtures("jobs_in_process")
def test_cells_whose_model_or_data_cannot_be_had_wait_for_a_later_launch(
    base, tmp_path, server, elsewhere, command, capsys  # noqa: F811
):  # fmt: skip
    address, requests = server
    lost = {"tasks.nli-en.train": f"{address}/later.tsv"}
    rows = [
        {"name": "hub", "settings": {"model": "nobody/nothing"}},
        {"name": "download", "settings": lost, "axes": {"train.steps": [1, 2]}},
        {"name": "folder", "settings": {"model": "./later"}},
        {"name": "here"},
    ]
    grid = write_config(tmp_path / "g.yaml", base | SHORT | {"rows": rows, "keep_models": "final"})
    with pytest.raises(UserError, match=r"1 of 5 cells were launched\. Left out: hub, because"):
        app(["grid", str(grid)], standalone_mode=False)
    assert requests == ["/later.tsv"]
    status = command("status", grid)
    assert status["counts"]["done"] == 1 and len(status["left_out"]) == 4
    tables = Path(base["out"], "grids", "g")
    assert "download train.steps=1; download train.steps=2, because cannot download" in (
        tables / "results.md"
    ).read_text(encoding="utf-8")
    with (tables / "results.csv").open(encoding="utf-8") as file:
        assert [bool(row["left_out"]) for row in csv.DictReader(file)] == [True] * 4 + [False]
    with pytest.raises(UserError, match=r"cannot be downloaded.* \(in g, cell hub\)"):
        metalearn.grid(grid, only=["row=hub"])
    with pytest.raises(UserError, match="Left out"):
        command("data", "fetch", grid)

    shutil.copy(tmp_path / "served" / "en.dev.tsv", tmp_path / "served" / "later.tsv")
    assert metalearn.grid(grid, only=["row=download"])["to_run"] == 2
    # Lost again, with the cache: what the cells had must stay in the grid, safe from `clean`.
    (tmp_path / "served" / "later.tsv").unlink()
    shutil.rmtree(tmp_path / "cache" / "downloads")
    with pytest.raises(UserError, match="Left out"):
        metalearn.grid(grid)
    assert [cell["seeds_done"] for cell in command("status", grid)["cells"]] == [0, 1, 1, 0, 1]


def over_quota(*_):
    raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))


@pytest.mark.parametrize("refused", ["metalearn.runs.quota._reserve", "os.fsync"])
def test_a_quota_that_no_tool_reports_stops_the_launch(base, monkeypatch, refused):
    grid = grid_of(base | SHORT)
    plan_grid(grid, grid.cells(), grid.cells(), dry_run=False)
    monkeypatch.setattr(refused, over_quota)
    monkeypatch.setattr(quota, "_mount_of", lambda _: ("/", "ext4"))
    with pytest.raises(UserError, match=r"0.0 MB is left of the quota.*a larger quota"):
        metalearn.grid(base | SHORT)
    assert not Path(base["out"], "jobs").exists()


def test_room_is_tried_without_writing_it(tmp_path, monkeypatch):
    def written():
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])

    reserve, blocks, before = quota._reserve, [], written()

    def counting(file, size):
        reserve(file, size)
        blocks.append(os.fstat(file.fileno()).st_blocks)

    monkeypatch.setattr(quota, "_reserve", counting)
    assert quota.tried_room(tmp_path, 2**27) is None
    assert written() - before < 2**21 and not list(tmp_path.iterdir())
    if not blocks:
        pytest.skip("this disk cannot reserve space")
    assert 512 * sum(blocks) >= 2**27


@pytest.mark.parametrize(
    ("tool", "report"),
    [
        (
            "quota",
            "Disk quotas for user me (uid 7):\n     Filesystem  blocks   quota   limit   grace\n"
            "  /other  9  9  9  1 0 0\n  {disk}  5000*  4000  {limit}  6days  12  0  0\n",
        ),
        ("lfs", "{disk}\n      5000  0  {limit}  -  12  0  0  -\n"),
    ],
)
def test_checkpoints_count_against_a_reported_quota(base, tmp_path, monkeypatch, tool, report):
    document = base | SHORT | {"axes": {"seed": [0, 1, 2]}}
    grid = grid_of(document)
    plan_grid(grid, grid.cells(), grid.cells(), dry_run=False)
    disk = dry_run(grid, jobs=3).disk
    room = disk.total - disk.checkpoints // 2
    text = report.format(disk=quota._mount_of(tmp_path)[0], limit=5000 + room // 1024)
    (tmp_path / tool).write_text(f"#!/bin/sh\nprintf %s {shlex.quote(text)}\nexit 1\n")
    (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(UserError, match=r"left of the quota.*--jobs below 3"):
        metalearn.grid(document, jobs=3)
    alone = dry_run(grid, jobs=1).disk
    assert alone.is_quota and alone.total <= alone.free


def test_a_job_names_the_quota_even_if_it_cannot_write_its_cause(tmp_path, monkeypatch):
    error = RuntimeError(f"I/O error: {os.strerror(errno.EDQUOT)} (os error 122)")
    assert "Free some of your disk quota" in describe(error)
    monkeypatch.setattr(os, "fsync", over_quota)
    Attempt(tmp_path).fail(0, describe(error))
    assert "the disk quota is used up" in Attempt(tmp_path).cause()
