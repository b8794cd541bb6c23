"""Check metalearn on this machine's GPU, offline, with the most informative checks first."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

from tests.gpu_check.experiments import STAGES
from tests.gpu_check.machine import Machine
from tests.gpu_check.runner import Check, Runner

_HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "OMP_NUM_THREADS": "1",
    "JOBLIB_MULTIPROCESSING": "0",
    "TOKENIZERS_PARALLELISM": "false",
    # Or asking whether there is a GPU would start CUDA, which a forked process cannot then use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


_FP32 = [(name, "fp32") for name in ("nli", "protonet", "reptile")]
_HALF = [("nli", "bf16"), ("nli", "fp16"), ("reptile", "fp16"), ("reptile", "bf16")]
_WITHOUT_ZERO = [(name, "fp32") for name in ("maml", "ridge", "dreca")]
_WORKLOADS = ("reptile-1", "reptile-8", "lora-1", "lora-8", "protonet-8", "finetune", "evaluate")
# A dry run leaves these out. Each runs the same code of this package as another check.
_REPEATS = (
    *("graphs-protonet", "graphs-finetune", "graphs-lora"),
    *("ranks-task", "ranks-zero-1", "ranks-zero-2", "ranks-groups", "defaults-fp16", "train-bert"),
    *("resume-protonet", "resume-ridge", "failed-capture", "time-reptile-8", "time-lora-8"),
)


def checks(machine):
    def check(name, function, *arguments, alone=False):
        return Check(name, f"tests.gpu_check.{function}", (machine, *arguments), alone)

    def layout(name, ranks, shards, zero, cases):
        chosen = cases[-1:] if machine.dry_run else cases
        return check(f"ranks-{name}", "ranks:layout", ranks, shards, zero, chosen)

    def training(name, model_type="xlm-roberta"):
        title = name if model_type == "xlm-roberta" else model_type
        return check(f"train-{title}", "one_rank:training", name, model_type)

    every = [
        check("kernels", "one_rank:kernels"),
        check("defaults", "one_rank:defaults", "auto"),
        *(
            check(f"graphs-{name}", "graphs:graphed_steps", name, None)
            for name in ("reptile", "protonet", "finetune")
        ),
        check("graphs-lora", "graphs:graphed_steps", "reptile", 16),
        layout("task-groups", 2, 1, 2, _WITHOUT_ZERO + _HALF[2:]),
        *(layout(f"zero-{zero}", 2, 2, zero, _FP32 + _HALF) for zero in (2, 3, 1)),
        check("defaults-fp16", "one_rank:defaults", "fp16"),
        check("wrong-device", "one_rank:wrong_device"),
        check("fit", "one_rank:fitting"),
        check("out-of-memory", "one_rank:running_out_of_memory"),
        check("sharded-memory", "ranks:sharded_memory"),
        *map(training, STAGES),
        *(training("protonet", model_type) for model_type in ("bert", "roformer")),
        check("adapt", "one_rank:adapting"),
        *(
            check(f"resume-{name}", "one_rank:resuming", name)
            for name in ("reptile", "protonet", "ridge")
        ),
        layout("groups-of-shards", 4, 2, 3, [("reptile", "fp32"), ("reptile", "bf16")]),
        check("kernel-tests", "one_rank:kernel_tests", "not cannot_be_captured"),
        check("failed-capture", "one_rank:kernel_tests", "cannot_be_captured"),
        *(check(f"time-{name}", "timing:beside_stock", name, alone=True) for name in _WORKLOADS),
    ]
    return [one for one in every if not (machine.dry_run and one.name.startswith(_REPEATS))]


def main():
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=", description=__doc__)
    parser.add_argument("only", nargs="*", default=["*"], help="Checks to run, as in 'ranks-*'.")
    parser.add_argument("--skip", nargs="+", default=[], help="Checks to leave out.")
    out = Path("runs/gpu-check", time.strftime("%Y%m%d-%H%M%S"))
    parser.add_argument("--out", type=Path, default=out, help="The folder for results and logs.")
    parser.add_argument("--seconds", type=int, default=510, help="Skip what is not done by then.")
    parser.add_argument("--jobs", type=int, help="Checks at once. The default is half the cores.")
    parser.add_argument("--dry-run", action="store_true", help="Use a pretend accelerator.")
    asked = parser.parse_args()
    os.environ |= _ENVIRONMENT | ({"CUDA_VISIBLE_DEVICES": ""} if asked.dry_run else {})
    os.environ.pop("METALEARN_DATA", None)
    if not asked.dry_run and subprocess.run([sys.executable, "-c", _HAS_GPU]).returncode:
        sys.exit("error: torch finds no GPU. `make doctor` says why, and --dry-run needs none")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with tempfile.TemporaryDirectory(prefix="metalearn-", ignore_cleanup_errors=True) as scratch:
        os.environ["METALEARN_CACHE"] = f"{scratch}/cache"
        every = checks(Machine(Path(scratch), asked.dry_run))
        chosen = [
            check
            for check in every
            if any(fnmatch(check.name, pattern) for pattern in asked.only)
            and not any(fnmatch(check.name, pattern) for pattern in asked.skip)
        ]
        if not chosen:
            sys.exit(f"error: no such check. Choose from {', '.join(one.name for one in every)}")
        jobs = asked.jobs or min(max(os.process_cpu_count() // 2, 1), 8)
        longest = max(240, asked.seconds // 2)
        deadline, preload = began + asked.seconds, ["tests.gpu_check.libraries"]
        results = Runner(asked.out, jobs, deadline, longest, preload).run(chosen)

    states = Counter(result["state"] for result in results)
    summary = ", ".join(f"{count} {state}" for state, count in states.items())
    print(f"{summary}, in {time.monotonic() - began:.0f} s. Results and logs are in {asked.out}")
    if skipped := [result["check"] for result in results if result["state"] == "skipped"]:
        print(f"Time ran out. To run the rest: make gpu-check ARGS='{' '.join(skipped)}'")
    sys.exit(bool(states["failed"]) or not states["passed"])


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Stopped")
