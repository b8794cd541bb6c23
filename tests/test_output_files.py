"""Writing to a file that the user names, which may be a link, a pipe or a device."""

import json
import os
import stat

import pytest

import metalearn
from metalearn.cli import app
from metalearn.errors import UserError
from tests.helpers import base_settings
from tests.tiny import SAMPLE


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    settings = base_settings(tiny(), tmp_path_factory.mktemp("outputs"))
    return metalearn.run(settings | {"finetune": {"steps": 1}})["stages"][0]["dir"]


@pytest.fixture(params=["predict", "data squad"])
def write(request, model, tmp_path):
    """Runs a command that writes one JSON value to a path."""
    row = {"premise": "a", "hypothesis": "b", "question": "q", "passage": "a b", "answer": "a"}
    (tmp_path / "row.json").write_text(json.dumps(row))
    start = ["data", "squad"] if request.param == "data squad" else ["predict", model]
    flag = ["-o"] if request.param == "predict" else []
    return lambda output: app(
        [*start, str(tmp_path / "row.json"), *flag, str(output)], standalone_mode=False
    )


@pytest.mark.parametrize("link", ["symbolic", "dangling", "hard"])
def test_a_link_is_written_through(write, tmp_path, link):
    target, output = tmp_path / "target", tmp_path / "output"
    if link != "dangling":
        target.write_text("old")
    (output.hardlink_to if link == "hard" else output.symlink_to)(target)
    write(output)
    assert output.samefile(target) and json.loads(target.read_text())


def test_a_pipe_is_written_through(write, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(tmp_path / "pipe")
        assert json.load(reader)
    assert (tmp_path / "pipe").is_fifo()


def test_a_device_is_written_through(write):
    reader, terminal = os.openpty()
    write(os.ttyname(terminal))
    assert os.read(reader, 1) == b"{"
    os.close(terminal)
    os.close(reader)


def test_a_private_file_stays_private_and_a_folder_is_refused(write, tmp_path):
    (tmp_path / "private").touch(0o600)
    write(tmp_path / "private")
    assert stat.S_IMODE((tmp_path / "private").stat().st_mode) == 0o600
    with pytest.raises(UserError, match="is a folder"):
        write(tmp_path)


def test_a_failure_leaves_a_linked_file_as_it_was(model, tmp_path):
    (tmp_path / "target").write_text("old")
    (tmp_path / "output").symlink_to(tmp_path / "target")
    (tmp_path / "bad.tsv").write_bytes((SAMPLE / "en.dev.tsv").read_bytes() + b"one cell\n")
    with pytest.raises(UserError, match="line 92"):
        app(
            ["predict", model, str(tmp_path / "bad.tsv"), "-o", str(tmp_path / "output")],
            standalone_mode=False,
        )
    assert (tmp_path / "target").read_text() == "old"
