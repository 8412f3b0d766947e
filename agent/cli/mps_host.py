"""`agent mps-host`."""

import click

from agent.cli.options import node_options
from agent.model.problems import UsageError
from agent.model.settings import Settings
from agent.service import host, logs


@click.command("mps-host")
@node_options
def mps_host(settings: Settings) -> None:
    """Own the MPS daemons, in a unit or pod apart from the agent's.

    It listens at --mps-host. Stopping it ends its daemons, and so their clients' work.
    """
    if not settings.mps_host:
        raise UsageError("bad-option", "mps-host has no socket to listen at", "add --mps-host SOCKET")
    logs.configure(settings.log_format)
    host.serve(settings.mps_host)
