"""Code snapshots, claims on jobs, and SLURM's messages. None of this needs a cluster."""

import pytest

from metalearn.cluster import scheduler, snapshot
from metalearn.cluster.attempts import Attempt, Submission
from metalearn.cluster.claims import cancel_launch
from metalearn.cluster.status import launcher_lock, survey
from metalearn.files import write_json
from metalearn.runs.job_tree import JobTree
from metalearn.runs.locks import Lock
from tests.helpers import ROOT


def test_a_snapshot_has_every_file_of_the_package_and_the_sample(tmp_path, monkeypatch):
    package, out = tmp_path / "metalearn", tmp_path / "runs"
    ours = ["a.py", "tasks/words.json", "report/page.css", "py.typed"]
    for name in [*ours, "__pycache__/a.pyc"]:
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(name)
    monkeypatch.setattr(snapshot, "PACKAGE", package)
    snapshot.take_snapshot(folder := snapshot.snapshot_path(out))

    copy = folder / "metalearn"
    assert [(copy / name).read_text() for name in ours] == ours
    assert not (copy / "__pycache__").exists()
    for path in (ROOT / "configs" / "sample").glob("*.*.*"):
        assert (copy / path.relative_to(ROOT)).read_bytes() == path.read_bytes()
    (package / "tasks/words.json").write_text("edited")
    assert snapshot.snapshot_path(out) != folder


def test_stopping_one_trial_of_a_sweep_spares_the_parent_that_another_waits_for(tmp_path):
    (tmp_path / "grids" / "trial").mkdir(parents=True)
    write_json(tmp_path / "grids" / "trial" / "grid.json", {})
    launcher = Lock(launcher_lock(tmp_path, "alive"))
    assert launcher.try_to_take()
    for job, launches in {"parent": "ab", "child-a": "a", "child-b": "b"}.items():
        attempt = Attempt.new(tmp_path, job)
        attempt.submit(Submission(grid="trial", launcher="alive"))
        for launch in launches:
            attempt.claim(launch, "trial")

    def live_after_stopping(launch):
        cancel_launch(JobTree(tmp_path, {"parent": None, f"child-{launch}": "parent"}), launch)
        jobs = JobTree(tmp_path, {"parent": None, "child-a": "parent", "child-b": "parent"})
        return [name for name, status in survey(jobs).items() if status.live]

    assert live_after_stopping("a") == ["parent", "child-b"]
    assert live_after_stopping("b") == []
    launcher.release()


@pytest.mark.parametrize(
    ("message", "is_outage"),
    [
        ("slurm_load_jobs error: Unable to contact slurm controller (connect failure)", True),
        ("slurm_load_jobs error: Socket timed out on send/recv operation", True),
        ("Batch job submission failed: Zero Bytes were transmitted or received", True),
        ("slurm_load_jobs error: Slurm backup controller in standby mode", True),
        ("slurm_load_jobs error: Invalid job id specified", False),
        ("Batch job submission failed: Invalid partition name specified", False),
        ("QOSMaxSubmitJobPerUserLimit: Job violates accounting/QOS policy", False),
    ],
)
def test_an_outage_is_waited_out_and_a_refusal_is_not(message, is_outage):
    assert isinstance(scheduler.failure(message), scheduler.Unanswered) == is_outage


def test_a_command_that_a_signal_cut_short_is_asked_again(tmp_path):
    script = 'test -e "$0" || { touch "$0"; kill $$; }; printf answer'
    asked = str(tmp_path / "asked")
    assert scheduler.outwait(lambda: scheduler.command("sh", "-c", script, asked)) == "answer"
