"""Time each workload with `metalearn bench` and stock transformers, and print a Markdown table."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import synthetic
from benchmarks.stock import seconds_of
from metalearn.config.overrides import parse_overrides
from metalearn.config.workloads import workload_experiment
from metalearn.engine.world import claim_device
from metalearn.formats import markdown_table
from metalearn.model.pretrained import find_model

WORKLOADS = ["reptile-1", "reptile-8", "protonet-8", "finetune", "evaluate"]
Figures = dict[str, Any]


def product_rate(precision: str) -> float:
    """The machine's best rate on a large matrix product, in FLOP/s."""
    device = claim_device()
    rows, size = (32768, 4096) if device.type == "cuda" else (4096, 1024)
    left, right = (
        torch.randn(count, size, device=device).to(getattr(torch, precision))
        for count in (rows, size)
    )
    return 2 * rows * size * size / min(seconds_of(lambda: left @ right.T) for _ in range(20))


def product_work(config: dict[str, Any], figures: Figures, training: bool) -> float:
    """Return the FLOP of one step's matrix products with weights.

    The last layer needs only one query for each pair.
    """
    hidden = config["hidden_size"]
    tokens, pairs = figures["tokens_per_step"], figures["pairs_per_step"]
    keys_and_values = 2 * hidden**2
    the_rest = 2 * hidden**2 + 2 * hidden * config["intermediate_size"]
    layers = config["num_hidden_layers"]
    forward = 2 * (tokens * (layers * keys_and_values + (layers - 1) * the_rest) + pairs * the_rest)
    return float(forward * (3 if training else 1))


def measure(command: list[str], deadline: float | None) -> Figures | None:
    try:
        timeout = deadline and max(0.1, deadline - time.monotonic())
        done = subprocess.run(
            [sys.executable, "-m", *command], stdout=subprocess.PIPE, check=True, timeout=timeout
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        print(error, file=sys.stderr)
        return None
    figures: Figures = json.loads(done.stdout)
    print(*command[:3], figures, file=sys.stderr)
    return figures | {"gib": figures["peak_gpu_gib"] or figures["peak_rss_gib"]}


def compare(asked: argparse.Namespace, settings: list[str]) -> bool:
    """Print the table. False if any run failed."""
    deadline = asked.seconds and time.monotonic() + asked.seconds
    experiment = workload_experiment("finetune", 1, 1, parse_overrides(settings))
    config = find_model(experiment.model, experiment.cache).config
    rows, baselines = [], {}
    for kernels in asked.kernels:
        for name in asked.workloads:
            workload, _, shot = name.partition("-")
            options = [f"--shot={shot or 8}", f"--steps={asked.steps}", *settings]
            ours = measure(
                ["metalearn", "bench", workload, "--json", f"kernels={kernels}", *options], deadline
            )
            row = [f"{name}, {kernels}" if len(asked.kernels) > 1 else name, "failed"]
            if ours:
                seconds = ours["seconds_per_step"]
                floor = product_work(config, ours, workload != "evaluate") / product_rate(
                    ours["precision"]
                )
                row[1:] = [
                    f"{seconds:.3g} s, {ours['gib']} GiB",
                    f"{floor:.3g} s ({floor / seconds:.0%})",
                ]
                for style in asked.baselines:
                    if (name, style) not in baselines:
                        baselines[name, style] = measure(
                            ["benchmarks.stock", workload, style, *options], deadline
                        )
                    theirs = baselines[name, style]
                    took = theirs["seconds_per_step"] if theirs else 0
                    row.append(
                        f"{took:.3g} s ({took / seconds:.2f}x), {theirs['gib']} GiB"
                        if theirs
                        else "failed"
                    )
            rows.append(row)
    print(markdown_table(["workload", "metalearn", "floor", *asked.baselines], rows))
    return not any("failed" in row for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument(
        "--workloads", nargs="+", default=WORKLOADS, help="A number after the name is the shot."
    )
    parser.add_argument(
        "--baselines", nargs="*", default=["tuned", "plain"], choices=["tuned", "plain"]
    )
    parser.add_argument("--kernels", nargs="+", default=["auto"])
    parser.add_argument("--steps", type=int, default=3, help="Timed steps, after one to warm up.")
    parser.add_argument(
        "--seconds", type=int, help="Count whatever has not finished by then as failed."
    )
    parser.add_argument(
        "--synthetic", action="store_true", help="Random weights and text, with no download."
    )
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        places = (
            {name: Path(scratch, name) for name in ("model", "data_dir", "cache")}
            if asked.synthetic
            else {}
        )
        if places:
            synthetic.write_model(places["model"])
            synthetic.write_data(places["data_dir"])
        sys.exit(
            not compare(
                asked, [*(f"{name}={path}" for name, path in places.items()), *asked.settings]
            )
        )


if __name__ == "__main__":
    main()
