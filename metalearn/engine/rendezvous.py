"""How the ranks of one machine find each other."""

import os
from pathlib import Path

RENDEZVOUS = "METALEARN_RENDEZVOUS"


def on_one_machine(file: Path) -> dict[str, str]:
    """Return environment variables that make ranks meet through `file` and talk over loopback.

    Nothing then listens on the network.
    """
    interfaces = {
        name: os.environ.get(name, "lo") for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    }
    return {RENDEZVOUS: f"file://{file}", **interfaces}
