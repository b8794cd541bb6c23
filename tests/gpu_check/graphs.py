"""Steps through CUDA graphs at full size, beside the same steps without them."""

from contextlib import nullcontext

import torch

from metalearn.config.workloads import workload_experiment
from metalearn.engine.world import joined_world
from metalearn.runs.prepare import Preparer
from metalearn.training.assemble import assemble
from metalearn.training.recipe import recipes
from tests.gpu_check.experiments import TOLERANCES
from tests.gpu_check.one_rank import counting_a_step, fastest_kernels
from tests.pretend_graphs import pretending


def graphed_steps(machine, workload, lora, figures):
    """`auto` keeps its graphs of whole steps, which train as `varlen` does and wait only once."""
    steps = 1 if machine.dry_run else 6
    section = "finetune" if workload == "finetune" else "train"
    # A large epsilon, or Adam would turn the rounding in a gradient that is truly zero into a step.
    settings = machine.full_size("graphs") | {"dropout": 0, f"{section}.adam_epsilon": 1e-3}

    def train(kernels):
        experiment = workload_experiment(workload, 1, steps, settings | {"kernels": kernels}, lora)
        stage = Preparer(experiment).stage(recipes(experiment, "bench")[0])
        with joined_world() as world, assemble(stage, experiment.runtime(), world) as training:
            method = training.method
            start = torch.cat(method.engine.weights)
            with counting_a_step(device) as counts:
                for step in [*range(steps), 0]:  # by the last, every graph is there
                    method.take_step(step)
            return torch.cat(method.engine.weights) - start, counts, method.learner

    with machine.on_device() as device, pretending() if machine.dry_run else nullcontext():
        if not machine.dry_run and fastest_kernels(device, torch.bfloat16) != "graphs":
            figures["kernels"] = "this card has no graphs"
            return
        (actual, counts, learner), (expected, *_) = train("auto"), train("varlen")
    figures |= counts | {"error": round(float((actual - expected).norm() / expected.norm()), 4)}
    assert learner._graphed_steps._graphs, "it fell back to graphs of the encoder alone"
    assert counts["host_reads"] == 1, "the host waited within a step"
    assert figures["error"] < TOLERANCES["bf16"], "the weights moved otherwise than with varlen"
