"""Times whole commands beside stock scripts, each in a new process, and prints a Markdown table.

DATA is the folder of public data sets that docs/data.md describes. The model must be of BERT's
family. It is downloaded and checked before anything is timed, and no token is cached.
"""

import argparse
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.waits.features import FEATURES
from benchmarks.waits.inputs import Inputs
from metalearn.process import tune_process

_STOCK = Path(__file__).with_name("stock.py")


def seconds(*arguments: object, on_processor: bool) -> float:
    """The time that a Python process takes, from its start to its exit."""

    def now() -> float:
        if on_processor:
            return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        return time.perf_counter()

    began = now()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{' '.join(map(str, arguments))} failed")
    return now() - began


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waits", description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--features", nargs="+", default=FEATURES, choices=FEATURES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10], help="times the usual")
    parser.add_argument(
        "--model", default="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    )
    parser.add_argument("--keep", type=Path, help="a folder to keep trained models in, for reuse")
    parser.add_argument("--prepare", action="store_true", help="fill that folder, and time nothing")
    parser.add_argument("--processor", action="store_true", help="processor seconds, and not wall")
    asked = parser.parse_args()
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or stock models fetch kernels on a GPU
    logging.disable(logging.WARNING)
    environment = dict(os.environ)
    tune_process()
    os.environ.clear()  # the stock scripts get none of our tuning
    os.environ.update(environment)

    print("| Command | Work | Ours | Stock | Ratio |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        kept = (asked.keep or Path(temporary)).resolve() / Path(asked.model).name
        for size in asked.sizes:
            for name in asked.features:
                with tempfile.TemporaryDirectory() as scratch:
                    inputs = Inputs(asked.data.resolve(), asked.model, kept, Path(scratch))
                    case = FEATURES[name](inputs, size)
                    if asked.prepare:
                        continue
                    ours = seconds("-m", "metalearn", *case.ours, on_processor=asked.processor)
                    stock = seconds(_STOCK, *case.stock, on_processor=asked.processor)
                figures = f"{ours:.1f} s | {stock:.1f} s | {stock / ours:.1f}"
                print(f"| {case.command} | {case.work} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
