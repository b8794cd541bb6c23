"""Time each workload beside stock transformers, and print a Markdown table."""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks import synthetic
from benchmarks.turns import Timings, Workload, take_turns
from metalearn.config.overrides import parse_overrides
from metalearn.errors import UserError
from metalearn.formats import markdown_table
from metalearn.process import tune_process

WORKLOADS = {
    "reptile-1": ("Reptile, 1-shot", Workload("reptile", 1)),
    "reptile-8": ("Reptile, 8-shot", Workload("reptile", 8)),
    "protonet-8": ("ProtoNet, 8-shot", Workload("protonet", 8)),
    "finetune": ("Fine-tuning", Workload("finetune")),
    "evaluate": ("Scoring, with the recheck", Workload("evaluate")),
    "lora-1": ("Reptile with LoRA 16, 1-shot", Workload("reptile", 1, lora=16)),
    "lora-8": ("Reptile with LoRA 16, 8-shot", Workload("reptile", 8, lora=16)),
}


def cells(timings: Timings) -> list[str]:
    ratios = timings.ratios
    return [
        f"{timings.device}, {timings.precision}",
        f"{statistics.median(timings.ours):.3g} s",
        f"{statistics.median(timings.stock):.3g} s",
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
        f"{timings.share_of_floor:.0%}",
    ]


def compare(names: list[str], rounds: int, changes: dict[str, Any], tuned: bool) -> bool:
    """Print the table. False if any workload failed."""
    rows, failed = [], False
    for name in names:
        title, workload = WORKLOADS[name]
        # A process of its own, so that no workload inherits another's heap.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            try:
                timings = process.submit(take_turns, workload, rounds, changes, tuned).result()
                rows.append([title, *cells(timings)])
            except BrokenExecutor:
                rows.append([title, "killed, perhaps for memory", "", "", "", ""])
                failed = True
        print(*rows[-1], sep="; ", file=sys.stderr)
    stock = "Tuned stock" if tuned else "Plain stock"
    print(markdown_table(["Workload", "On", "Ours", stock, "Ratio", "Share of the floor"], rows))
    return not failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3, help="Timed, after one to warm up.")
    parser.add_argument("--plain", action="store_true", help="Compare with untuned stock code.")
    parser.add_argument(
        "--synthetic", action="store_true", help="Random weights and text, with no download."
    )
    asked = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch:
        places = {}
        if asked.synthetic:
            places = {name: str(Path(scratch, name)) for name in ("model", "data_dir", "cache")}
            synthetic.write_model(Path(places["model"]))
            synthetic.write_data(Path(places["data_dir"]))
        try:
            changes = places | parse_overrides(asked.settings)
            sys.exit(not compare(asked.workloads, asked.rounds, changes, tuned=not asked.plain))
        except UserError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
