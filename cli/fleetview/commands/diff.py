import click

from fleetview.support import coverage, options, output
from fleetview_core.util import times
from fleetview_tui.render import common, drift


@click.command("diff")
@click.argument("host")
@click.argument("other", required=False)
@click.option("--since", metavar="TIME", help="Compare HOST with itself at this time: 2h, 7d or an ISO time.")
@options.as_json
@options.connection
def command(host: str, other: str | None, since: str | None, as_json: bool) -> None:
    """Two hosts' configuration side by side, or one host's then and now.

    Only what differs is listed, riskiest first. It exits with 0 either way.

    \b
    fleetview diff gpu017 gpu018
    fleetview diff gpu017 --since 2d
    """
    if (other is None) == (since is None):
        raise click.UsageError("Give either a second host or --since, such as --since 2d.")
    client = options.client()
    found = client.diff(host, other, since=since)
    if as_json:
        output.show_json(found)
    else:
        names = ("Then", "Now") if other is None else (host, other)
        output.show(common.spaced(drift.differences(found, names, times.now(), dated=other is None)))
    coverage.show(client, host, since, None)
