import contextlib

import click

from fleetview.support import coverage, options, output
from fleetview_core.client.collector import Refused
from fleetview_core.schemas.drift import Drift
from fleetview_tui.render import hosts


@click.command("host")
@click.argument("name", shell_complete=options.complete_host)
@click.option("--since", metavar="TIME", help="Also list the incidents that have closed since then.")
@options.at
@options.as_json
@options.connection
def command(name: str, since: str | None, at: str | None, as_json: bool) -> None:
    """One host: incidents, GPUs, CUDA, processes and configuration.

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
    # `status` tells of a broken baseline.
    with contextlib.suppress(Refused):
        drift = client.drift(hosts=name, at=at)
    output.show(hosts.host(host, drift))
    coverage.show(client, name, since, at if since else None)
