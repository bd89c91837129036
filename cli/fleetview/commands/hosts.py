import shlex
from collections.abc import Callable
from typing import get_args

import click

from fleetview.support import options, output
from fleetview_core import schemas
from fleetview_core.catalog.causes import CAUSES, Owner, Remedy, Severity
from fleetview_core.schemas import filters
from fleetview_core.util import hostlists, times
from fleetview_tui.render import common
from fleetview_tui.render.common import marked, plain

_WORDS: dict[str | None, list[str]] = {
    "state": [*get_args(schemas.HostState), "recording", "silenced"],
    "cause": [*CAUSES],
    "severity": [*Severity],
    "owner": [*Owner],
    "remedy": [filters.DRAIN, *Remedy],
}
_FIGURES: dict[str, tuple[str, Callable[[schemas.HostSummary], float | str | None]]] = {
    "utilization": ("Util %", lambda host: host["utilization_percent"]),
    "temperature": ("Temp °C", lambda host: host["temperature_celsius"]),
    "power": ("Power W", lambda host: host["power_watts"]),
    "seen": (
        "Last seen",
        lambda host: host["last_seen"] and times.format_local(times.from_iso(host["last_seen"]), times.now()),
    ),
}


@click.command("hosts")
@click.argument("terms", metavar="[FILTER]...", nargs=-1)
@click.option("--pool", metavar="NAME", help="The same as the filter pool:NAME.")
@click.option("--problems", is_flag=True, help="Only the hosts with problems.")
@click.option("--sort", type=click.Choice(get_args(schemas.HostOrder)), default="worst", show_default=True)
@click.option("--list", "as_list", is_flag=True, help="Print one host list, for clush or scontrol.")
@options.hosts
@options.at
@options.as_json
@options.connection
def command(
    terms: tuple[str, ...],
    pool: str | None,
    problems: bool,
    sort: schemas.HostOrder,
    as_list: bool,
    hosts: str | None,
    at: str | None,
    as_json: bool,
) -> None:
    """The hosts that match a filter, worst first.

    \b
    fleetview hosts --problems
    fleetview hosts pool:train driver:580 --sort temperature
    fleetview hosts remedy:drain --list
    fleetview hosts code:79
    """
    terms += (f"pool:{pool}",) if pool else ()
    for term in filters.parse(shlex.join(terms)):
        # An empty answer to a mistyped word would read as an all-clear.
        if term.field == "code" and not all(map(str.isdecimal, term.words)):
            raise click.UsageError("code: takes the number of an Xid, such as code:79.")
        if term.field in _WORDS and not term.is_in(_WORDS[term.field]):
            raise click.UsageError(f"{term.field}: takes {', '.join(_WORDS[term.field])}.")
    found = options.client().hosts(hosts=hosts, filter=shlex.join(terms), sort=sort, problems=problems, at=at)
    if as_json:
        output.show_json(found)
    elif as_list:
        output.show(plain(hostlists.fold(host["host"] for host in found)), wrap=False)
    elif found:
        headings = ("Host", "State", "Usable", *([_FIGURES[sort][0]] if sort in _FIGURES else []), "Pool", "Problems")
        output.show(common.table(headings, (_cells(host, sort) for host in found)), wrap=False)
    else:
        click.echo("No host matches.")


def _cells(host: schemas.HostSummary, sort: str) -> common.Cells:
    figures = [_FIGURES[sort][1](host)] if sort in _FIGURES else []
    return [
        plain(host["host"]),
        marked("recording" if host["imported"] else host["state"]),
        plain(None if host["imported"] else f"{host['gpu_counts']['available']}/{host['gpu_counts']['total']}"),
        *(plain(f"{one:,.0f}" if isinstance(one, float) else one) for one in figures),
        plain(host["pool"]),
        plain(", ".join(host["causes"])),
    ]
