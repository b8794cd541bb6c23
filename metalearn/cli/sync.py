"""`metalearn sync`."""

from metalearn.cli.common import Cluster, Json, Launched, emit, name_and_settings
lazy from metalearn import api
lazy from metalearn.tracking import upload


def sync(arguments: Launched = None, cluster: Cluster = None, as_json: Json = False) -> None:
    """Send W&B all that it lacks of a folder of runs: after working offline, or after an outage."""
    out, _ = api.find_out(*name_and_settings(arguments), cluster)
    sent = upload.sync(out)
    emit({"sent": sent}, f"Sent {len(sent)} run(s).", as_json)
