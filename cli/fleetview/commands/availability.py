from typing import get_args

import click

from fleetview.support import data_source, options, output
from fleetview_core import schemas
from fleetview_tui.render import history


@click.command("availability")
@options.period
@click.option(
    "--by", "--group-by", type=click.Choice(get_args(schemas.AvailabilityGrouping)), default="pool", show_default=True
)
@options.hosts
@data_source.archive_options
@options.as_json
@options.connection
def command(
    since: str | None, until: str | None, by: schemas.AvailabilityGrouping, hosts: str | None, as_json: bool
) -> None:
    """The share of GPU time that jobs could use, and what took the rest.

    Without --since it covers everything recorded. Unobserved time is given apart, and maintenance is left out.

    \b
    fleetview availability --since 30d
    fleetview availability --since 7d --by cause
    fleetview availability --archive s3://gpus/fleetview --since 365d --by site
    """
    client = data_source.connect()
    options.require_known(client, hosts)
    found = client.availability(by=by, hosts=hosts, since=since, until=until)
    if as_json:
        output.show_json(found)
    else:
        output.show(history.availability(found))
