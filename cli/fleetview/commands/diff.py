import click

from fleetview.support import coverage, options, output
from fleetview_core.util import times
from fleetview_tui.render import common, drift


@click.command("diff")
@click.argument("host")
@click.argument("other", required=False)
@click.option("--since", type=options.TIME, help="Compare HOST now with HOST at this time, such as 2d.")
@options.as_json
@options.connection
def command(host: str, other: str | None, since: str | None, as_json: bool) -> None:
    """Compare two hosts' configuration, or one host's over time.

    Only the values that differ are listed, riskiest first. The exit code is 0 whether or not there are differences.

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
