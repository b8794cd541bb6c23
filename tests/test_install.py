"""An installed copy, in an environment of its own and away from the checkout.

It borrows our other packages.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT, wait_for
from tests.test_slurm import INSIDE, needs_cluster, slurm

PIP = [sys.executable, "-m", "pip", "--quiet"]


def output(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def not_in_a_clone(folder, names):
    left_out = (".venv", ".git", "runs", "wandb", "dist") if Path(folder) == ROOT else ()
    return [name for name in names if name in left_out or name.endswith(("_cache", "__pycache__"))]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environments that a wheel and a git URL give."""
    folder = tmp_path_factory.mktemp("install")
    source = shutil.copytree(ROOT, folder / "source", ignore=not_in_a_clone)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--message=test"]):
        output(*git, *arguments)
    output(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, source)
    packages = {}
    for name, requirement in {
        "wheel": next(folder.glob("*.whl")),
        "git": f"git+{source.as_uri()}",
    }.items():
        venv.create(folder / name)
        output(*PIP, "--python", folder / name / "bin/python", "install", "--no-deps", requirement)
        (packages[name],) = (folder / name).glob("lib/*/site-packages")
        (packages[name] / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    return packages


def demo(packages, *arguments, cwd, prefix=()):
    command = packages.parents[2] / "bin/metalearn"
    return json.loads(
        output(*prefix, command, arguments[0], "demo", *arguments[1:], "--json", cwd=cwd)
    )


@pytest.mark.xdist_group("slurm")
def test_a_wheel_and_a_git_url_give_the_same_files_and_run_the_demo(installed, tiny, tmp_path):
    wheel, git = (
        {
            path.relative_to(packages): path.read_bytes()
            for path in packages.glob("metalearn/**/*.*[!c]")
        }
        for packages in installed.values()
    )
    assert wheel == git and Path("metalearn/slurm/site.yaml") in wheel
    demo(installed["wheel"], "grid", f"model={tiny()}", "parallel.ranks=1", cwd=tmp_path)
    results = list(tmp_path.glob("runs/*/result.json"))
    assert len(results) == 3
    assert (
        json.loads(results[0].with_name("provenance.json").read_bytes())["starts"][0]["commit"]
        is None
    )


@needs_cluster
@pytest.mark.xdist_group("slurm")
def test_an_installed_copy_submits_to_the_cluster(installed, tiny, tmp_path):
    cell = ["--only=method=reptile", f"model={tiny()}", "parallel.ranks=1"]
    assert (
        demo(installed["git"], "grid", "--cluster=test", *cell, cwd=tmp_path, prefix=INSIDE)[
            "to_run"
        ]
        == 1
    )
    wait_for(lambda: not slurm("squeue", "--noheader"), pause=0.5)
    assert len(list(tmp_path.glob("runs/train-reptile-*/result.json"))) == 1
