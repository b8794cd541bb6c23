"""The files, configs and trained stages that the timed commands start from."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import metalearn
from metalearn.config.experiment import load_experiment
from metalearn.config.settings import ReadOptions
from metalearn.model.pretrained import find_model
from metalearn.runs.plan import Plan
from metalearn.tasks import task_kind

Row = dict[str, Any]
XNLI = [f"xnli/test-{code}.tsv" for code in ("de", "tr", "ur", "fr", "ar", "zh", "es", "en")]


class Inputs:
    """Writes inputs into `scratch`. What is slow to make goes in `kept`, and is made once."""

    def __init__(self, data: Path, model: str, kept: Path, scratch: Path) -> None:
        self.data, self.kept, self.scratch = data, kept, scratch
        self.cache = kept / "cache"
        os.environ["METALEARN_CACHE"] = str(self.cache)
        self.model = find_model(model, self.cache).folder

    def pairs(self, files: list[str], count: int, name: str = "pairs") -> Path:
        """A file of NLI pairs, which repeat only once all of `files` are used."""
        nli = task_kind("nli")
        rows = (
            {"premise": one.first, "hypothesis": one.second, "label": nli.labels[one.gold]}
            for file in itertools.cycle(files)
            for one in nli.read(self.data / file, ReadOptions(), None)
            if not one.skip
        )
        return self._write(name, itertools.islice(rows, count))

    def topics(self, language: str, split: str, count: int) -> Path:
        kind = task_kind("classification")
        path = self.data / "sib200" / language / f"{split}.tsv"
        kind = kind.with_labels(kind.find_labels([(path, ReadOptions())], None))
        examples = list(kind.read(path, ReadOptions(), None))
        # The files are sorted by label, so the labels take turns.
        groups = [[one for one in examples if one.gold == n] for n in range(len(kind.labels))]
        mixed = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups)))
        rows = ({"text": one.first, "label": kind.labels[one.gold]} for one in mixed)
        return self._write(f"{language}-{split}", itertools.islice(rows, count))

    def questions(self, kind: str, file: str, part: slice, name: str) -> Path:
        def answer(gold: Any) -> str:
            return gold[0][1] if kind == "qa" else gold[0]["texts"][0]

        examples = list(task_kind(kind).read(self.data / file, ReadOptions(), None))[part]
        rows = (
            {"question": one.first, "passage": one.second, "answer": answer(one.gold)}
            for one in examples
        )
        return self._write(name, rows)

    def settings(self, **settings: Any) -> dict[str, Any]:
        places = {"model": str(self.model), "out": str(self.scratch / "runs")}
        return places | {"wandb": {"mode": "disabled"}} | settings

    def config(self, **settings: Any) -> Path:
        (path := self.scratch / "waits.yaml").write_text(json.dumps(self.settings(**settings)))
        return path

    def uncached_config(self, **settings: Any) -> Path:
        """A config whose cache shows only that the model has passed its check."""
        cache = self.scratch / "cache"
        experiment = load_experiment(self.settings(**settings))
        Plan(experiment).add(experiment, "waits")
        for name in ("checked", "digests"):
            if (self.cache / name).exists():
                shutil.copytree(self.cache / name, cache / name)
        return self.config(cache=str(cache), **settings)

    def stage(self) -> Path:
        """A model with an NLI head, after two steps on German and one on Turkish."""
        settings = self.settings(
            out=str(self.kept / "runs"),
            tasks={
                "de": {"train": str(self.data / XNLI[0])},
                "tr": {"train": str(self.data / XNLI[1])},
            },
            train={"tasks": ["de"], "steps": 2, "batch_size": 8},
            finetune={"steps": 1, "batch_size": 8},
            target="tr",
        )
        if not (found := list(self.kept.glob("runs/finetune-*[0-9a-f]"))):
            found = [metalearn.run(settings)["stages"][-1]["dir"]]
        return Path(found[0])

    def stopped_run(self, config: Path, name: str) -> int:
        """Put a run that was stopped early in `scratch`. Returns the steps that it had taken."""
        out, copy = self.scratch / "runs", self.kept / name
        if copy.exists():
            shutil.copytree(copy, out)
        else:
            command = [sys.executable, "-m", "metalearn", "run", str(config)]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
                while process.poll() is None and not any(out.glob("*/provenance.json")):
                    time.sleep(0.005)
                process.send_signal(signal.SIGUSR2)
            shutil.copytree(out, copy)
        (metrics,) = out.glob("*.partial/metrics.jsonl")
        return len(metrics.read_bytes().splitlines())

    def _write(self, name: str, rows: Iterable[Row]) -> Path:
        with (path := self.scratch / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        return path
