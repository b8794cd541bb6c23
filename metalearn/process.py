"""Process-wide tuning, for processes that run only metalearn. Apply it before importing torch."""

import gc
import os


def tune_process() -> None:
    # OpenMP's threads spin for milliseconds between operations, which slows a step a hundredfold
    # once any other process wants one of their cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # By default, garbage collection takes a quarter of the time to import torch and transformers.
    gc.set_threshold(50_000)
