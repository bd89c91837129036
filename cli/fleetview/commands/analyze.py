import click

from fleetview.support import data_source, options, output
from fleetview_core.model import sites
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import counted
from fleetview_tui.render import common

SHOWN = 50


@click.command("analyze")
@data_source.archive_options
@options.period
@options.hosts
@options.as_json
@options.connection
def command(since: str | None, until: str | None, hosts: str | None, as_json: bool) -> None:
    """Wait until the collector has analysed all stored data.

    The collector analyses new data by itself. Use this command in a script that sends or imports data and then reads
    the results. It needs the operator token, and exits with 1 if part of the analysis fails.

    With --archive, it instead searches the archived readings for anomalies, prints what it finds, and stores nothing.
    --since, --until and --hosts apply only then.

    \b
    fleetview import gpus.csv && fleetview analyze && fleetview incidents
    fleetview analyze --archive s3://gpus/fleetview --since 90d
    """
    if data_source.is_archive():
        _analyze_archive(hosts, since, until, as_json)
        return
    if since or until or hosts:
        raise click.UsageError("--since, --until and --hosts need --archive.")
    result = options.client().analyze()
    if as_json:
        output.show_json(result)
    elif not result["errors"]:
        click.echo(f"Everything stored is analysed: {counted(result['open_incidents'], 'open incident')}.")
    if result["errors"]:
        raise FleetviewError("\n".join(result["errors"]))


def _analyze_archive(hosts: str | None, since: str | None, until: str | None, as_json: bool) -> None:
    archive = data_source.open_archive()
    options.require_known(archive, hosts)
    result = archive.analyze(hosts=hosts, since=since, until=until)
    if as_json:
        output.show_json(result)
        return
    if not result["readings"]:
        raise FleetviewError("The archive has no readings of this period.")
    found, now = sites.with_full_names(result["incidents"]), times.now()
    headline = (
        f"{counted(len(found), 'incident')}, {result['open_incidents']:,} still open, in "
        f"{counted(result['readings'], 'reading')} of {counted(result['hosts_diagnosed'], 'host')}"
    )
    shown = [common.incident(one, now, evidence=False) for one in found[-SHOWN:]]
    output.show(common.spaced([common.plain(headline, "bold"), *shown]))
    if len(found) > SHOWN:
        click.echo(f"These are the latest {SHOWN}. Narrow the period, or use --json.", err=True)
