"""Runs the commands of docs/tutorial.md, with a tiny model and a few steps."""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.conftest import REAL_DATA
from tests.helpers import ROOT, json_lines
from tests.reference import sample_rows


def put_parsinlu(folder):
    """The real files where they are at hand, and otherwise the synthetic sample in their layout."""
    for split in ("train", "dev", "test"):
        if (real := Path(REAL_DATA or folder, "parsinlu/entailment", f"{split}.csv")).exists():
            shutil.copy(real, folder)
            continue
        rows = [
            [n, row["premise"], row["hypothesis"], row["label"][0], ""]
            for n, row in enumerate(sample_rows("nli-fa", split))
        ]
        with (folder / f"{split}.csv").open("w", encoding="utf-8") as file:
            csv.writer(file).writerows([["", "sent1", "sent2", "label", "source"], *rows])


def test_the_tutorial(tiny, tmp_path):
    put_parsinlu(tmp_path)
    blocks = re.findall(
        r"```(sh|yaml|python)\n(.*?)```",
        (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"),
        re.DOTALL,
    )
    configs = (text for language, text in blocks if language == "yaml")
    for name, config in zip(("persian", "unlabelled"), configs, strict=True):
        for setting, quick in (
            (r"model: \S+", f"model: {tiny()}"),
            (r"sources: \S+", "sources: demo"),
            (r"steps: \d+", "steps: 2"),
        ):
            config = re.sub(setting, quick, config)
        (tmp_path / f"{name}.yaml").write_text(config, encoding="utf-8")
    script = [
        text if language == "sh" else f"python - <<'END'\n{text}END\n"
        for language, text in blocks
        if language != "yaml" and "curl" not in text
    ]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command, environment = ["bash", "-euc", "".join(script)], os.environ | {"PATH": path}
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert "saw unlabelled text" in printed
    assert len(list(tmp_path.glob("runs/train-supervised-*"))) == 1
    assert "Gain or noise" in (tmp_path / "runs/grids/persian/report.html").read_text(
        encoding="utf-8"
    )
    with (tmp_path / "test.csv").open(encoding="utf-8") as file:
        assert len(json_lines(tmp_path / "predictions.jsonl")) == len(list(csv.DictReader(file)))
