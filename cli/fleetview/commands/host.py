import contextlib

import click

from fleetview.support import coverage, options, output
from fleetview_core.client.collector import Refused
from fleetview_core.schemas.drift import Drift
from fleetview_tui.render import hosts


@click.command("host")
@click.argument("name", shell_complete=options.complete_host)
@click.option("--since", type=options.TIME, help="Also list the incidents that have closed since then.")
@options.at
@options.as_json
@options.connection
def command(name: str, since: str | None, at: str | None, as_json: bool) -> None:
    """Show one host's incidents, GPUs and configuration.

    It also lists the host's GPU processes, containers and Python environments, and whether CUDA starts.

    \b
    fleetview host gpu017
    fleetview host gpu017 --since 2h
    fleetview host gpu017 --at 03:12
    """
    client, drift = options.client(), list[Drift]()
    host = client.host(name, since=since, at=at)
    if as_json:
        output.show_json(host)
        return
    # A broken baseline is reported by `status`, and must not hide the host.
    with contextlib.suppress(Refused):
        drift = client.drift(hosts=name, at=at)
    output.show(hosts.host(host, drift))
    coverage.show(client, name, since, at if since else None)
