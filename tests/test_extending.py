"""The examples of docs/extending.md, and a method written against the first release."""

import ast
import json
import os
import re
import subprocess
import sys

import pytest

import metalearn
from metalearn.methods import METHODS
from metalearn.methods.supervised import Supervised
from tests.helpers import OPTIMISER, ROOT, assert_same_weights, weights
from tests.reference import sample_rows


def test_the_examples_train_a_five_label_kind_on_two_ranks(tiny, tmp_path):
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    stars, smoothed, script = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    script = re.sub(r'"sentence-transformers/[^"]+"', f'"{tiny()}"', script)
    for name, text in {"stars.py": stars, "smoothed.py": smoothed, "main.py": script}.items():
        (tmp_path / name).write_text(text)
    rows = [f"{row['premise']},{n % 5 + 1}\n" for n, row in enumerate(sample_rows("nli-en"))]
    for name, part in {"train.csv": rows[:200], "test.csv": rows[200:]}.items():
        (tmp_path / name).write_text("".join(["review,label\n", *part]))
    done = subprocess.run(
        [sys.executable, "main.py"],
        cwd=tmp_path,
        env=os.environ,
        stdout=subprocess.PIPE,
        check=True,
    )
    scores = ast.literal_eval(done.stdout.decode())["reviews"]["test"]
    assert scores["n"] == 100 and scores["within_one"] > scores["accuracy"] > 0
    (config,) = tmp_path.glob("runs/finetune-smoothed-*/model/config.json")
    assert list(json.loads(config.read_text())["id2label"].values()) == list("12345")


class StepsTheEngineItself(Supervised):
    """As the first release's ProtoNet did, with the head's type in place of its name."""

    def step(self, step):
        examples = self.batch(step)
        share = self.learner.forward(examples, step)
        loss = self.learner.mean(share, share.losses(), share.places >= 0, len(examples))
        self.engine.step(loss, self.lr(step), share.kind.head)


@pytest.mark.parametrize("tasks", [["nli-en"], ["nli-en", "qa-fa"]])
def test_a_method_written_for_the_first_release_trains_alike(base, monkeypatch, tasks):
    monkeypatch.setitem(METHODS, "earlier", "")  # so that it is removed again
    metalearn.register_method("earlier", StepsTheEngineItself)
    theirs, ours = (
        metalearn.run(base | {"train": OPTIMISER | {"method": method, "tasks": tasks, "steps": 4}})
        for method in ("earlier", "supervised")
    )
    assert_same_weights(weights(theirs["stages"][0]), weights(ours["stages"][0]))
