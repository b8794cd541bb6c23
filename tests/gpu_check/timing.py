"""The workloads of `make bench`, beside tuned stock code. A dry run times the CPU."""

import statistics

from benchmarks.compare import WORKLOADS
from benchmarks.turns import take_turns


def beside_stock(machine, name, figures):
    rounds = 1 if machine.dry_run else 20
    timings = take_turns(WORKLOADS[name][1], rounds, machine.full_size("timing"))
    figures |= {
        "ms": round(1000 * statistics.median(timings.ours), 1),
        "stock ms": round(1000 * statistics.median(timings.stock), 1),
        "ratio": round(statistics.median(timings.ratios), 1),
    }
