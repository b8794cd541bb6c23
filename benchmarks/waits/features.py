"""What is timed: for each feature, our command and the stock script, on the same rows."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import metalearn
from benchmarks.waits.inputs import XNLI, Inputs
from metalearn.runs.folders import StageFolder
from metalearn.runs.manifest import Manifest

_LANGUAGES = ["hin_Deva", "ind_Latn", "deu_Latn", "pes_Arab", "arb_Arab", "zho_Hans", "urd_Arab"]
_LANGUAGES += ["swh_Latn", "hau_Latn", "ace_Latn"]
_STEPS_OF_A_STOPPED_RUN, _TEST_ROWS = 3, 1564


@dataclass(frozen=True)
class Case:
    """A row of the table, and the arguments of its two commands."""

    command: str
    work: str
    ours: list[object]
    stock: list[object]


def fetch(inputs: Inputs, size: int) -> Case:
    """Up to ten times the usual size no pair repeats, which would flatter ours."""
    files = [*XNLI, *(file.replace("test", "dev") for file in XNLI), "mnli/mnli_train.tsv"]
    rows = inputs.pairs(files, count := 8000 * size)
    config = inputs.uncached_config(tasks={"pairs": {"train": str(rows)}}, train={"tasks": "pairs"})
    stock = ["tokenise", inputs.model, rows, inputs.scratch / "tokens.npz"]
    return Case("`data fetch`", f"{count:,} pairs", ["data", "fetch", config], stock)


def fit(inputs: Inputs, size: int) -> Case:
    rows = inputs.topics("hin_Deva", "train", count := 50 * size)
    metalearn.Predictor(inputs.model)  # which checks the model
    ours = ["fit", rows, f"--model={inputs.model}", "--adapt=ridge", "-o", inputs.scratch / "ours"]
    return Case("`fit`", f"{count:,} rows", ours, ["fit", inputs.model, rows, inputs.scratch / "a"])


def predict(inputs: Inputs, size: int) -> Case:
    rows, stage = inputs.pairs(["xnli/dev-tr.tsv"], count := 100 * size), inputs.stage()
    ours, stock = ["predict", stage, rows], ["predict", stage / "model", rows]
    return Case("`predict`", f"{count:,} pairs", [*ours], [*stock])


def evaluate(inputs: Inputs, size: int) -> Case:
    tasks = {
        f"topics-{number}": {
            "kind": "classification",
            "train": str(inputs.topics(language, "train", 700)),
            "test": str(inputs.topics(language, "test", 21)),
        }
        for number, language in enumerate(_LANGUAGES[:size])
    }
    settings = {"tasks": list(tasks), "shots": [1, 2], "draws": 3, "adapt": "logistic"}
    config = inputs.uncached_config(tasks=tasks, evaluate=settings)
    files = [task[split] for task in tasks.values() for split in ("train", "test")]
    work = f"{6 * len(tasks)} on 21 test rows, in {len(tasks)} language(s)"
    return Case("Evaluations", work, ["run", config], ["evaluate", inputs.model, *files])


def answer(kind: str, title: str, file: str, inputs: Inputs, size: int) -> Case:
    """The stock script has a span head for DROP too, where ours is the number-aware model."""
    train = inputs.questions(kind, file, slice(0, 80 * size), "train")
    test = inputs.questions(kind, file, slice(-2 * size, None), "test")
    config = inputs.uncached_config(
        tasks={kind: {"kind": kind, "train": str(train), "test": str(test)}},
        train={"tasks": kind, "steps": size, "batch_size": 2},
        target=kind,
    )
    length = 384 if kind == "qa" else 512
    stock = ["answer", inputs.model, train, test, size, length, inputs.scratch / "stock"]
    work = f"{size} step(s) of 2 windows, and {2 * size} test questions"
    return Case(title, work, ["run", config], stock)


def maml(inputs: Inputs, size: int) -> Case:
    rows = inputs.pairs(XNLI[1:], 2000)
    train = {"method": "maml", "tasks": "maml", "steps": size, "shot": 1, "queries": 1, "queue": 1}
    config = inputs.uncached_config(tasks={"maml": {"train": str(rows)}}, train=train)
    stock = ["maml", inputs.model, rows, size, inputs.scratch / "stock"]
    return Case("MAML", f"{size} second-order step(s) of 6 pairs", ["run", config], stock)


def dreca(inputs: Inputs, size: int) -> Case:
    rows = inputs.pairs(XNLI[1:], count := 50 * size)
    train = {"method": "reptile", "tasks": "dreca", "steps": 0, "shot": 1, "dreca": True}
    config = inputs.uncached_config(tasks={"dreca": {"train": str(rows)}}, train=train)
    stock = ["dreca", inputs.model, rows]
    return Case("DReCa", f"clustering {count:,} pairs", ["run", config], stock)


def analyze(inputs: Inputs, size: int) -> Case:
    stage, count = StageFolder.find(str(inputs.stage())), 10 * size
    (stage.path / "analysis.json").unlink(missing_ok=True)
    files = []
    for number, (name, folder) in enumerate(zip(("de", "tr"), stage.chain()[::-1], strict=True)):
        rows = folder.stage().data[name].store("train").at_most(count).rows  # as `analyze` draws
        lines = (path := inputs.pairs([XNLI[number]], 5010, name)).read_bytes().splitlines(True)
        path.write_bytes(b"".join(lines[row - 1] for row in rows))
        files.append(path)
    ours = ["analyze", stage.path, f"--rows={count}", "-o", inputs.scratch / "figures"]
    stock = ["analyze", stage.chain()[1].model, stage.model, *files, inputs.scratch]
    return Case("`analyze`", f"{count:,} rows", ours, stock)


def report(inputs: Inputs, size: int) -> Case:
    """On copies of one stage, with as many test rows as FarsTail."""
    count, out = 30 * size, inputs.kept / f"report-{size}"
    if not (out / "done").exists():
        files = dict(zip(("train", "dev", "test"), XNLI, strict=False))
        task = {split: str(inputs.pairs([file], 4, split)) for split, file in files.items()}
        config = inputs.config(
            out=str(out),
            tasks={"tr": task},
            target="tr",
            finetune={"steps": 0},
        )
        command = [sys.executable, "-m", "metalearn", "grid", str(config)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        _copy_cell(Manifest.load(out, "waits"), count)
        (out / "done").touch()
    (predictions,) = out.glob("evaluations/*/*/test.jsonl")
    ours = ["report", Manifest.load(out, "waits").folder, "--rows=0"]
    stock = ["report", inputs.scratch, *[predictions] * count]
    return Case("`report`", f"{count:,} stages of {_TEST_ROWS:,} test rows", [*ours], stock)


def _copy_cell(manifest: Manifest, count: int) -> None:
    (cell,), out = manifest.cells, manifest.out
    (predictions,) = out.glob("evaluations/*/*/test.jsonl")
    predictions.write_bytes(predictions.read_bytes() * (_TEST_ROWS // 4))
    clusters = {"dev": [0, 0, 0, 1], "test": list(range(_TEST_ROWS))}
    predictions.with_name("clusters.json").write_text(json.dumps(clusters))
    shutil.rmtree(out / cell.stages[0] / "model")
    names = [f"finetune-copy-{number}" for number in range(count)]
    for name in names:
        shutil.copytree(out / cell.stages[0], out / name)
    cells = [cell.model_copy(update={"labels": {"row": name}, "models": [name]}) for name in names]
    manifest.model_copy(update={"cells": cells, "parents": dict.fromkeys(names)}).save()


def resume(inputs: Inputs, size: int) -> Case:
    """Our tokens are still cached. The stock script tokenises only the batches that it draws."""
    rows = inputs.pairs(XNLI, count := 4000 * size)
    train = {"tasks": "pairs", "steps": _STEPS_OF_A_STOPPED_RUN, "batch_size": 8}
    config = inputs.config(tasks={"pairs": {"train": str(rows)}}, train=train)
    left = _STEPS_OF_A_STOPPED_RUN - inputs.stopped_run(config, f"stopped-{size}")
    stock: list[object] = ["resume", inputs.model, rows, inputs.kept / "stock.pt"]
    if not (inputs.kept / "stock.pt").exists():
        command = [sys.executable, Path(__file__).with_name("stock.py"), *stock, 1, ""]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    work = f"the last {left} step(s) of a stage on {count:,} pairs"
    return Case("Resuming", work, ["run", config], [*stock, left, inputs.scratch / "stock"])


FEATURES: dict[str, Callable[[Inputs, int], Case]] = {
    "fetch": fetch,
    "fit": fit,
    "predict": predict,
    "evaluate": evaluate,
    "qa": partial(answer, "qa", "QA", "xquad/xquad.de.json"),
    "drop": partial(answer, "drop", "DROP", "drop/train.json"),
    "maml": maml,
    "dreca": dreca,
    "analyze": analyze,
    "report": report,
    "resume": resume,
}
