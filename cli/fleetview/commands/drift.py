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
@click.option("--since", metavar="TIME", help="Also list each host's own changes since: 2h, 7d or an ISO time.")
@click.option("--baseline", "file", metavar="FILE", help="Judge by this file in place of the collector's own.")
@click.option("--risk", type=click.Choice(RISKS), default="low", help="Only this risk and higher.")
@click.option("--group-by", type=click.Choice(drift_rendering.GROUPINGS), help="Put the text under headings.")
@click.option("--check", is_flag=True, help="Exit with 1 on drift, and 3 if that cannot be told.")
@data_source.archive_options
@options.as_json
@options.connection
def command(
    hosts: str | None, since: str | None, file: str | None, risk: Risk, group_by: str | None, check: bool, as_json: bool
) -> None:
    """Hosts that differ from their like or from the baseline, riskiest first.

    Like hosts share a pool and a GPU model. It also warns of trouble to come, and shows rollouts. With --check it
    exits with 0 for no drift, 1 for drift (a split or an unfinished rollout too; a host's own changes never), and 3
    if it cannot tell.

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
    # Neither a host that was asked about by name and not looked at, nor an old archive, may pass.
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
        _note(f"No like host to compare with: {hostlists.fold(seen['alone'])}.")
    for section in baselines.parse(baseline or "").sections:
        if section.pool and not any(baselines.matches(pool, section.pool) for pool in seen["pools"]):
            _note(f"No host is in the baseline's [{section.title}].{suggestion(section.pool, seen['pools'])}")


def _note(message: str) -> None:
    click.echo(printable(message), err=True)
