"""Settings for a process that is ours alone. They must be made before torch loads."""

import gc
import os


def tune_process() -> None:
    # OpenMP's threads spin for milliseconds between operations, which slows a step a hundredfold once any other
    # process wants one of their cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # At its usual pace, the collector takes a quarter of the time that torch and transformers need to load.
    gc.set_threshold(50_000)
