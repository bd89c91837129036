from pathlib import Path

import click

from fleetview.support import coverage, data_source, options, output
from fleetview_core.config import baseline as baselines
from fleetview_core.model import sites
from fleetview_core.schemas import drift
from fleetview_core.schemas.drift import RISKS, DriftCoverage, Risk
from fleetview_core.util import hostlists, times
from fleetview_core.util.errors import FleetviewError, suggestion
from fleetview_core.util.text import printable
from fleetview_tui.render import common
from fleetview_tui.render import drift as drift_rendering

DRIFT_FOUND, CANNOT_TELL = 1, 3


@click.command("drift")
@options.hosts
@click.option("--since", type=options.TIME, help="Also list what has changed on each host since then, such as 2d.")
@click.option("--baseline", "file", metavar="FILE", help="Compare with this baseline instead of the collector's.")
@click.option("--risk", type=click.Choice(RISKS), default="low", help="Show only this risk and higher.")
@click.option("--group-by", type=click.Choice(drift_rendering.GROUPINGS), help="Group the list under headings.")
@click.option("--check", is_flag=True, help="Exit with 1 on drift, and with 3 if fleetview cannot tell.")
@data_source.archive_options
@options.as_json
@options.connection
def command(
    hosts: str | None, since: str | None, file: str | None, risk: Risk, group_by: str | None, check: bool, as_json: bool
) -> None:
    """List hosts whose configuration differs from the rest.

    Each host is compared with its peers, which are the hosts with the same pool and GPU model, or with a baseline file
    (see `fleetview baseline`). The list is sorted riskiest first. It also shows upgrades that are under way, and
    changes that will take effect at the next reboot.

    With --check, the exit code is 0 for no drift, 1 for drift and 3 if fleetview cannot tell. Peers with no majority
    value and unfinished upgrades count as drift. The changes that --since adds do not.

    \b
    fleetview drift --group-by pool
    fleetview drift --since 2d
    fleetview drift --check --baseline baseline.toml --risk medium
    """
    try:
        client, baseline = data_source.connect(), None if file is None else _read(file)
        rows = client.drift(hosts=hosts, since=since, baseline=baseline)
        seen = client.drift_coverage(hosts=hosts)
        if not seen["judged"] and (check or not as_json):
            raise FleetviewError(f"No configuration is known for {'any host' if hosts is None else repr(hosts)}.")
    except FleetviewError as error:
        if not check:
            raise
        _note(f"Error: {error}")
        raise SystemExit(CANNOT_TELL) from None
    rows = [row for row in rows if RISKS.index(row["risk"]) <= RISKS.index(risk)]
    if as_json:
        output.show_json(rows)
    else:
        rows = sites.with_full_names(rows)
        headline = drift_rendering.headline(rows, len(seen["judged"]), risk)
        output.show(common.spaced([headline, *drift_rendering.drift(rows, times.now(), group_by)]))
    coverage.show(client, hosts, since, None)
    _note_blind_spots(seen, baseline)
    if check and any(map(drift.is_drift, rows)):
        raise SystemExit(DRIFT_FOUND)
    # The check must not pass for a named host with no known configuration, or on an out-of-date archive.
    if check and ((hosts and seen["unseen"]) or data_source.is_behind(client)):
        raise SystemExit(CANNOT_TELL)


def _read(file: str) -> str:
    try:
        text = baselines.read(Path(file).expanduser())
        if not baselines.parse(text).sections:
            raise FleetviewError("it declares nothing. `fleetview baseline HOST` writes one.")
        return text
    except FleetviewError as error:
        raise FleetviewError(f"Baseline {file}: {error}") from None


def _note_blind_spots(seen: DriftCoverage, baseline: str | None) -> None:
    if seen["unseen"]:
        _note(f"No configuration is known for {hostlists.fold(seen['unseen'])}.")
    if seen["alone"] and baseline is None:
        _note(f"No other host of the same pool and GPU model to compare with: {hostlists.fold(seen['alone'])}.")
    for section in baselines.parse(baseline or "").sections:
        if section.pool and not any(baselines.matches(pool, section.pool) for pool in seen["pools"]):
            _note(f"No host is in the baseline's [{section.title}].{suggestion(section.pool, seen['pools'])}")


def _note(message: str) -> None:
    click.echo(printable(message), err=True)
