"""Says how much of a period was observed, so that "nothing found" is not mistaken for "nothing happened"."""

from typing import TYPE_CHECKING

import click

from fleetview_core.client.collector import Client
from fleetview_core.format import wording

if TYPE_CHECKING:
    from fleetview_collector.archive.reader import Archive

# With --json, the observed share goes to standard error, and only when it is below this.
WARN_BELOW = 0.95


def show(
    source: "Client | Archive", hosts: str | None, since: str | None, until: str | None, empty: str | None = None
) -> None:
    """Prints the last line of an answer about a period. `empty` is the message for an answer with no rows."""
    if not (since or until or empty):
        return
    found = source.availability(by="pool", hosts=hosts, since=since, until=until)
    if not click.get_current_context().params.get("as_json"):
        # Recordings have no observed time, so an answer about all of them is complete without it.
        is_complete = not (since or until or wording.was_observed(found)) and source.hosts(hosts=hosts, limit=1)
        click.echo(empty if is_complete else wording.nothing_found(empty, found) if empty else wording.observed(found))
    elif (since or until) and found.get("observed", 1) < WARN_BELOW:
        click.echo(wording.observed(found), err=True)
