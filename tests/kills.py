"""Seeded kills of real runs, each of which must still end as an undisturbed one does.

`python -m tests.kills [--kills 100] [--seed 0]` is the long form.
"""

import argparse
import itertools
import os
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

import metalearn
from metalearn.errors import EXIT_INTERRUPTED
from tests.helpers import (
    AUXILIARY,
    COMMAND,
    assert_identical,
    base_settings,
    cli_json,
    wait_for,
    write_config,
)
lazy from tests.tiny import write_model

METHODS = {
    "supervised": {"method": "supervised"},
    "reptile": {
        "method": "reptile",
        "shot": 2,
        "queue": 2,
        "adam_state": "keep",
        "outer_momentum": 0.5,
    },
    "serial reptile": {"method": "reptile", "shot": 2, "queue": 2, "update": "serial"},
    "protonet": {"method": "protonet", "shot": 2},
    "dreca": {"method": "protonet", "shot": 2, "dreca": True},
    "maml": {"method": "maml", "shot": 2, "queue": 2},
    "protomaml": {"method": "protomaml", "shot": 2, "queue": 2},
}
PHASES = ("tokenising", "training", "saving", "publishing")
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


class Kill(NamedTuple):
    phase: str
    signal: str
    victim: str


def trial(model, folder, method, ranks, random, phases, wandb="disabled"):
    """Kill one run in each of the `phases` in turn, and then let it finish.

    Returns the kills that landed.
    """
    train = METHODS[method] | {"tasks": AUXILIARY, "lr": 1e-3, "steps": 30, "eval_every": 10}
    settings = base_settings(model, folder / "runs") | {
        "train": train,
        "precision": "bf16",
        "dropout": 0.1,
    }
    settings |= {
        "cache": str(folder / "cache"),
        "checkpoint": {"steps": 3},
        "parallel": {"ranks": ranks},
    }
    config = write_config(
        folder / "run.yaml", settings | {"max_rows": {"dev": 20}, "wandb": {"mode": wandb}}
    )
    signals = itertools.cycle(random.sample(SIGNALS, len(SIGNALS)))
    landed = [kill for phase in phases if (kill := _kill(config, phase, next(signals), random))]

    def finish(**changes):
        if ranks == 1:
            return metalearn.run(config, changes)["stages"][0]
        return cli_json("run", config, *(f"{name}={value}" for name, value in changes.items()))[
            "stages"
        ][0]

    assert_identical(finish(), finish(out=folder / "calm", cache=folder / "calm cache"))
    for litter in ("*.lease", "*.partial", "*checkpoints", ".????????.*"):
        assert not list((folder / "runs").rglob(litter)), litter
    return landed


def _kill(config, phase, number, random):
    folder, began = config.parent, time.time()
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background shell ignores it, and the run would too

    def fresh(pattern):
        with suppress(FileNotFoundError):
            return any(path.stat().st_mtime > began for path in folder.glob(pattern))

    ending = random.choice(["predictions", "model", "result.json"])
    pattern = {
        "tokenising": "cache/tokens/*",
        "training": "runs/*.partial/provenance.json",
        "saving": "runs/*.partial/checkpoints/saving/*",
        "publishing": f"runs/*/{ending}",
    }[phase]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryFile("w+") as messages,
        subprocess.Popen(
            [*COMMAND, "run", config], stdout=messages, stderr=messages, env=environment
        ) as launcher,
    ):
        family = [psutil.Process(launcher.pid)]
        wait_for(lambda: launcher.poll() is not None or fresh(pattern), pause=0.001)
        if phase == "training":
            time.sleep(random.uniform(0.01, 0.1))
        try:
            family += [
                one for one in family[0].children() if "metalearn.cluster.rank" in one.cmdline()
            ]
            victim = random.randrange(len(family))
            family += [
                process for process in family[0].children(recursive=True) if process not in family
            ]
            family[victim].send_signal(number)
        except psutil.NoSuchProcess:
            victim = None
        launcher.wait(60)
        wait_for(lambda: not any(map(_lives, family)), seconds=40)
        messages.seek(0)
        said = messages.read()
    assert "Traceback" not in said, said
    if victim is None:  # it finished first
        assert launcher.returncode == 0, said
        return None
    assert launcher.returncode or phase == "publishing", said
    if number != signal.SIGKILL and phase in ("training", "saving"):
        assert launcher.returncode == EXIT_INTERRUPTED and "saved after step" in said, said
    return Kill(phase, number.name, f"rank {victim - 1}" if victim else "launcher")


def _lives(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    asked = parser.parse_args()
    random, landed = Random(asked.seed), []
    phases = [
        "tokenising",
        "tokenising",
        "training",
        "saving",
        "training",
        "saving",
        "publishing",
        "publishing",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch, "model"))
        for run, (method, ranks) in enumerate(
            zip(itertools.cycle(METHODS), itertools.cycle([1, 2]))
        ):
            if len(landed) >= asked.kills:
                break
            (folder := Path(scratch, str(run))).mkdir()
            wandb = (
                "disabled" if run % 3 else "offline"
            )  # which adds a process that must not be left behind
            landed += trial(
                model, folder, method, ranks, random, phases[: asked.kills - len(landed)], wandb
            )
            print(
                f"{method} on {ranks} rank(s) is unharmed: {len(landed)} kills so far", flush=True
            )
    for name, values in zip(Kill._fields, zip(*landed, strict=True), strict=True):
        print(name, dict(Counter(values)))


if __name__ == "__main__":
    # One thread, as in the runs that are killed, so that results agree to the bit.
    os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_ERROR_REPORTING": "false"}
    main()
