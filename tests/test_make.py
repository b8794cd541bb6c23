"""How `make` chooses and keeps its environment. The packages themselves are not installed."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

PYTHON = Path(sys.base_prefix, "bin", "python3")


@pytest.fixture
def make(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))
    }
    environment["PATH"] = f"{tmp_path / 'bin'}:{PYTHON.parent}:{environment['PATH']}"

    def run(*arguments):
        command = ["make", "install", "install=true", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run


def write_older_python(path):
    """It runs `-c CODE` as a Python that says it is 3.11."""
    path.unlink(missing_ok=True)
    path.write_text(f'#!/bin/sh\nexec {PYTHON} -c "import sys; sys.version_info = (3, 11); $2"\n')
    path.chmod(0o755)


def test_an_older_python_gets_one_line_and_leaves_nothing(make, tmp_path):
    write_older_python(tmp_path / "bin/python3")
    refused = make()
    (line,) = (refused.stdout + refused.stderr).splitlines()
    assert refused.returncode and "needs Python 3.15" in line
    assert not (tmp_path / ".venv").exists()


def test_an_environment_is_kept_until_its_python_changes(make, tmp_path):
    assert make().returncode == 0
    (marker := tmp_path / ".venv/marker").touch()
    write_older_python(tmp_path / "bin/python3")
    assert make().returncode == 0 and marker.exists()  # python3 is not needed any more
    assert make("PYTHON=python3").returncode and marker.exists()

    write_older_python(tmp_path / ".venv/bin/python")
    assert make().returncode and marker.exists()  # nothing is cleared until it can be rebuilt
    assert make(f"PYTHON={PYTHON}").returncode == 0 and not marker.exists()
    assert (tmp_path / ".venv/installed").exists()


def test_an_environment_whose_python_was_upgraded_in_place_is_rebuilt(make, tmp_path):
    assert make().returncode == 0
    (packages,) = (tmp_path / ".venv/lib").iterdir()
    packages.rename(packages.with_name("python3.11"))
    assert make().returncode == 0
    assert list((tmp_path / ".venv/lib").iterdir()) == [packages]
