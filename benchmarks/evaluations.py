"""Times few-shot evaluation of an untrained model, beside encoding the same texts once.

DATA is a folder like SIB-200's: one folder for each language, with train.tsv, dev.tsv and test.tsv.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from metalearn.config.experiment import load_experiment
from metalearn.config.settings import SPLITS
from metalearn.engine.world import joined_world
from metalearn.evaluation.frozen import FrozenModel
from metalearn.process import tune_process
from metalearn.runs.plan import Plan

MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def experiment_on(data: Path, model: str) -> dict[str, Any]:
    tasks = {
        folder.name: {"kind": "classification", **{s: str(folder / f"{s}.tsv") for s in SPLITS}}
        for folder in sorted(data.absolute().iterdir())
    }
    evaluate = {"tasks": list(tasks), "shots": [1, 4, 8, 16], "adapt": "prototypes"}
    return {"model": model, "tasks": tasks, "evaluate": evaluate, "wandb": {"mode": "disabled"}}


def time_encoding(settings: dict[str, Any]) -> tuple[int, float]:
    """The number of texts, and the seconds of one pass over them with the model already loaded."""
    experiment = load_experiment(settings)
    plan = Plan(experiment)
    planned = plan.models[plan.add(experiment, "benchmark").last_model]
    assert planned.folder
    tasks = [request.data for request in planned.requests]
    stores = [(task.store(split), task.kind) for task in tasks for split in SPLITS]
    with joined_world() as world:
        model = FrozenModel(planned.folder, world, experiment.precision)
        began = time.perf_counter()
        texts = sum(len(model.encode(store, kind).embeddings) for store, kind in stores)
        return texts, time.perf_counter() - began


def time_run(settings: dict[str, Any], draws: int) -> str:
    """The whole command, from a full token cache and an empty `out`."""
    with tempfile.TemporaryDirectory() as scratch:
        config, out = Path(scratch, "run.yaml"), Path(scratch, "runs")
        config.write_text(json.dumps(settings | {"out": str(out)}))
        command = [sys.executable, "-m", "metalearn", "run", str(config), f"evaluate.draws={draws}"]
        began = time.perf_counter()
        done = subprocess.run([*command, "--json"], stdout=subprocess.PIPE, check=True)
        seconds = time.perf_counter() - began
        size = sum(path.stat().st_blocks * 512 for path in out.rglob("*"))
    count = len(json.loads(done.stdout)["evaluations"])
    return f"{seconds:7.1f} s  {count:,} evaluations ({draws} draws), in {size / 1e6:.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--draws", type=int, nargs="+", default=[5, 50])
    asked = parser.parse_args()
    tune_process()
    settings = experiment_on(asked.data, asked.model)
    texts, seconds = time_encoding(settings)
    print(f"{seconds:7.1f} s  encoding {texts:,} texts once", flush=True)
    for draws in asked.draws:
        print(time_run(settings, draws), flush=True)


if __name__ == "__main__":
    main()
