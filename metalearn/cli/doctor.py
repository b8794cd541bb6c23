"""`metalearn doctor`."""

from typing import Annotated

import typer

from metalearn.cli.common import Cluster, Json, emit, name_and_settings
lazy from metalearn.cluster.doctor import examine
lazy from metalearn.config.experiment import load_experiment
lazy from metalearn.config.profile import load_profile, site_settings


def doctor(
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[CONFIG] [NAME=VALUE]...")
    ] = None,
    cluster: Cluster = None,
    wait: Annotated[
        float, typer.Option(help="Seconds to wait for the test job on the cluster.")
    ] = 600,
    as_json: Json = False,
) -> None:
    """Check the install, folders, data and devices. With --cluster, also submit a test job."""
    config, overrides = name_and_settings(arguments)
    profile = load_profile(cluster)
    experiment = load_experiment(config or "reptile", overrides, site_settings(profile))
    findings = []
    for finding in examine(experiment, profile, wait):
        typer.echo(
            f"{'ok' if finding.ok else 'FAILED':6} {finding.check}: {finding.detail}", err=as_json
        )
        findings.append(finding)
    ok = all(finding.ok for finding in findings)
    emit(
        {"ok": ok, "checks": list(map(vars, findings))},
        "All is well." if ok else "Some checks failed.",
        as_json,
    )
    raise typer.Exit(0 if ok else 1)
