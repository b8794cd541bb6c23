"""`metalearn sweep`."""

from typing import Annotated

import typer

from metalearn.cli.common import Cluster, Json, Overrides, emit
from metalearn.errors import UserError
lazy from metalearn.cluster.agents import Agent, run_agents_here
lazy from metalearn.cluster.machine import jobs_at_once
lazy from metalearn.cluster.slurm import Slurm
lazy from metalearn.cluster.sweep import Sweep
lazy from metalearn.config.documents import PROFILES, locate
lazy from metalearn.config.profile import load_profile


def sweep(
    name: Annotated[str, typer.Argument(metavar="SWEEP", help="A sweep file, or a built-in name.")],
    overrides: Overrides = None,
    cluster: Cluster = None,
    agents: Annotated[
        int, typer.Option(min=0, help="Agents to start. With 0, start `wandb agent` yourself.")
    ] = 1,
    count: Annotated[
        int | None, typer.Option(min=1, help="The most trials for each agent.")
    ] = None,
    trials_as_jobs: Annotated[
        bool,
        typer.Option(
            "--trials-as-jobs", help="Keep the agents here, and submit each trial to the cluster."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Create a W&B sweep and start agents, here or as SLURM jobs."""
    if trials_as_jobs and not cluster:
        raise UserError("--trials-as-jobs needs --cluster")
    profile = load_profile(cluster)
    options = [f"--cluster={locate(cluster, PROFILES)}"] if cluster and trials_as_jobs else []
    planned = Sweep(name, overrides or [], profile, options)
    out, ranks, jobs = planned.experiment.out, planned.prepare(), []
    if profile:
        slurm = Slurm(profile, out, f"sweep-{planned.name}")
        parameters = slurm.parameters(ranks, one_task=not trials_as_jobs) | {
            "array_parallelism": profile.max_jobs
        }
    else:
        jobs_at_once(agents, ranks)
    agent = Agent(planned.create(), count, str(out), profile.max_requeues if profile else 0)
    typer.echo(f"Add agents with: wandb agent {agent.sweep}", err=True)
    if not profile or trials_as_jobs:
        run_agents_here(agent, agents, None if profile else ranks)
    elif agents:
        jobs = [job.id for job in slurm.submit(parameters, [agent] * agents)]
    emit(
        {"sweep": agent.sweep, "jobs": jobs},
        f"Sweep {agent.sweep}" + (f", agents in jobs {' '.join(jobs)}" if jobs else ""),
        as_json,
    )
