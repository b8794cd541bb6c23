"""Times what a user waits for besides training steps, through the command line.

It needs the `small` sources.
"""

import argparse
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metalearn.config.experiment import known_tasks, load_experiment
from metalearn.config.settings import Runtime
from metalearn.data.sources import fetch
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import Manifest
from metalearn.tasks import task_kind
from metalearn.tasks.tokenising import read_split

Timing = tuple[str, float]
LANGUAGES = ["nli-en", "nli-es", "nli-de", "nli-fr"]


class Waits:
    """Runs commands on generated inputs, and times them."""

    def __init__(self, folder: Path, model: str, size: float) -> None:
        self.folder, self.size = folder, size
        self.base = {
            "model": model,
            "sources": "small",
            "out": str(folder / "runs"),
            "wandb": {"mode": "disabled"},
        }

    def count(self, usual: int) -> int:
        return round(usual * self.size)

    def config(self, **settings: Any) -> str:
        (self.folder / "waits.yaml").write_text(json.dumps(self.base | settings))
        return str(self.folder / "waits.yaml")

    def command(self, *arguments: object) -> tuple[float, str]:
        began = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", "metalearn", *map(str, arguments)],
            stdout=subprocess.PIPE,
            check=True,
        )
        return time.perf_counter() - began, done.stdout.decode()

    def rows(self, tasks: list[str], count: int) -> Path:
        """A file of `count` of the tasks' training rows, repeated as needed."""
        experiment, rows = load_experiment(self.base), []
        for task in map(known_tasks(experiment).__getitem__, tasks):
            for one in read_split(
                task,
                task_kind(task.kind),
                "train",
                [fetch(source, experiment) for source in task.sources("train")],
            ).usable:
                if task.kind == "nli":
                    rows.append(
                        {
                            "premise": one.first[:2000],
                            "hypothesis": one.second,
                            "label": "enc"[one.gold],
                        }
                    )
                elif task.kind == "qa":
                    rows.append({"question": one.first, "passage": one.second, "answers": one.gold})
                else:
                    texts = one.gold[0]["texts"]
                    rows.append(
                        {
                            "question": one.first,
                            "passage": one.second,
                            "answer": texts if texts[1:] else texts[0],
                        }
                    )
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
        with (path := self.folder / "rows.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(itertools.islice(itertools.cycle(lines), count))
        return path

    def _features(self, kind: str, tasks: list[str], count: int) -> Iterator[Timing]:
        task = {"kind": kind, "train": str(self.rows(tasks, count))}
        config = self.config(tasks={"mine": task}, train={"tasks": ["mine"]})
        for state in ("new", "cached"):
            yield (
                f"tokenising {count:,} {kind} rows, {state}",
                self.command("data", "fetch", config)[0],
            )

    def nli(self) -> Iterator[Timing]:
        return self._features("nli", LANGUAGES, self.count(160_000))

    def qa(self) -> Iterator[Timing]:
        return self._features("qa", ["qa-fa"], self.count(9_000))

    def drop(self) -> Iterator[Timing]:
        return self._features("drop", ["drop-en"], self.count(7_500))

    def run(self) -> Iterator[Timing]:
        """A short run's first step and checkpoint, and then its model in use."""
        train, count = {"tasks": ["nli-de"], "steps": 3}, self.count(100)
        config = self.config(
            train=train,
            target="nli-fa",
            checkpoint={"steps": 2},
            max_rows={"dev": count, "test": 8},
        )
        self.command("data", "fetch", config)
        began, logged = time.perf_counter(), list[float]()
        with subprocess.Popen(
            [sys.executable, "-m", "metalearn", "run", config], stdout=subprocess.DEVNULL
        ) as process:
            while len(logged) < 3 and process.poll() is None:
                steps = [
                    line
                    for log in self.folder.glob("runs/*/metrics.jsonl")
                    for line in log.read_bytes().splitlines()
                ]
                logged += [time.perf_counter()] * (len(steps) - len(logged))
                time.sleep(0.02)
        yield "from the command to the end of its first step", logged[0] - began
        yield "a checkpoint", logged[2] - logged[1] - json.loads(steps[2])["seconds"]
        (stage,) = self.folder.glob("runs/train-*")
        yield (
            f"predict, {count:,} pairs",
            self.command("predict", stage, self.rows(["nli-de"], count))[0],
        )
        yield f"analyze, {count:,} rows", self.command("analyze", stage, f"--rows={count}")[0]

    def answers(self) -> Iterator[Timing]:
        """Training and decoding, for QA and DROP."""
        for name, count in (("qa-fa", self.count(20)), ("drop-en", self.count(20))):
            train = {"tasks": [name], "steps": 3, "batch_size": 6}
            config = self.config(train=train, max_rows={"dev": 1, "test": 1})
            (stage,) = json.loads(self.command("run", config, "--json")[1])["stages"]
            last = StageFolder.find(stage["dir"]).metrics()[-1]
            yield f"a step of 6 {name} windows, with {last['tokens']:,} tokens", last["seconds"]
            yield (
                f"predict, {count:,} {name} questions",
                self.command("predict", stage["dir"], self.rows([name], count))[0],
            )

    def dreca(self) -> Iterator[Timing]:
        count = self.count(500)
        train = {"method": "protonet", "tasks": ["mine"], "steps": 0, "shot": 1, "queries": 1}
        config = self.config(
            tasks={"mine": {"train": str(self.rows(["nli-de"], count))}},
            train=train | {"dreca": True},
        )
        yield f"a run that only clusters {count:,} pairs for DReCa", self.command("run", config)[0]

    def report(self) -> Iterator[Timing]:
        """On copies of one stage, with as many test rows as FarsTail."""
        count, out = self.count(100), self.folder / "runs"
        self.command(
            "grid",
            self.config(target="nli-fa", finetune={"steps": 0}, max_rows={"dev": 8, "test": 4}),
        )
        manifest = Manifest.load(out, "waits")
        (cell,), names = manifest.cells, [f"finetune-copy-{number}" for number in range(count)]
        predictions = next(out.glob("evaluations/*/*/test.jsonl"))
        predictions.write_bytes(predictions.read_bytes() * (1564 // 4))
        for name in names:
            shutil.copytree(
                out / cell.stages[0], out / name, ignore=shutil.ignore_patterns("model")
            )
        cells = [
            cell.model_copy(update={"labels": {"row": name}, "models": [name]}) for name in names
        ]
        manifest.model_copy(update={"cells": cells, "parents": dict.fromkeys(names)}).save()
        yield f"report, {count:,} stages", self.command("report", manifest.folder, "--rows=0")[0]


def main() -> None:
    parts = ["nli", "qa", "drop", "run", "answers", "dreca", "report"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--model", default="FacebookAI/xlm-roberta-base")
    parser.add_argument("--size", type=float, default=1, help="A multiple of the usual sizes.")
    asked = parser.parse_args()
    for part in asked.parts:
        with tempfile.TemporaryDirectory() as folder:
            waits = Waits(Path(folder), asked.model, asked.size)
            waits.base["cache"] = (
                str(Path(folder, "cache"))
                if part in ("nli", "qa", "drop", "dreca")
                else str(Runtime().cache)
            )
            for what, seconds in getattr(waits, part)():
                print(f"{seconds:7.1f} s  {what}", flush=True)


if __name__ == "__main__":
    main()
