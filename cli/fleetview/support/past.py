"""Where a command about the past gets its answer: a collector, or with --archive the files that collectors left."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from fleetview.support import options
from fleetview_core.client.collector import Client
from fleetview_core.format import wording
from fleetview_core.model import sites
from fleetview_core.util import times
from fleetview_core.util.text import printable

if TYPE_CHECKING:
    from fleetview_collector.archive.reader import Archive
    from fleetview_collector.archive.workers import Progress

# Beside JSON, the share that was observed is told only when it is less than this.
MOSTLY = 0.95

# Only the flag counts here. As a setting, `archive.url` says where a collector writes.
from_archive = options.combined(
    options.setting("archive.url", "--archive", metavar="URL", help="Answer from this archive, for all its sites."),
    options.setting(
        "archive.scheduler", "--scheduler", metavar="ADDRESS", help="Read the archive on this Dask cluster."
    ),
)


def is_archived() -> bool:
    given = options.flags()
    if "archive.scheduler" in given and "archive.url" not in given:
        raise click.UsageError("--scheduler needs --archive.")
    if "url" in given and "archive.url" in given:
        raise click.UsageError("Give --url or --archive, not both.")
    return "archive.url" in given


def source() -> "Client | Archive":
    return archive() if is_archived() else options.client()


def is_behind(source: "Client | Archive") -> bool:
    return not isinstance(source, Client) and bool(sites.behind(source.ends, times.to_iso(times.now())))


def archive() -> "Archive":
    options.require_cluster()
    from fleetview_collector.archive.reader import Archive
    from fleetview_collector.archive.workers import Workers

    context, own = click.get_current_context(), options.settings().archive
    workers = Workers(own.scheduler, context.with_resource(_progress_bar()))
    context.call_on_close(workers.close)
    opened, now = Archive(own.url or "", workers, options.flags().get("site")), times.now()
    since = times.parse_moment(context.params["since"], now) if context.params.get("since") else 0
    until = min(now, times.parse_end(context.params.get("until") or "now", since, now))
    # Even the usual lag matters where it is much of the period.
    for site, end in sites.behind(opened.ends, times.to_iso(until), (until - since) // 10).items():
        click.echo(printable(f"Site {site} is archived only up to {end[:16].replace('T', ' ')} UTC."), err=True)
    return opened


@contextlib.contextmanager
def _progress_bar() -> Iterator["Progress"]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    task = bar.add_task("")

    def show(label: str, done: int, total: int) -> None:
        bar.update(task, description=label, completed=done, total=total)
        if sys.stderr.isatty():
            # Gone before anything else is printed.
            bar.start() if done < total else bar.stop()

    try:
        yield show
    finally:
        if sys.stderr.isatty():
            bar.stop()


def say_observed(
    source: "Client | Archive", hosts: str | None, since: str | None, until: str | None, empty: str | None = None
) -> None:
    """Ends an answer about a period. Where nothing was found, `empty` says so and this is the whole answer."""
    if not (since or until or empty):
        return
    found = source.availability(by="pool", hosts=hosts, since=since, until=until)
    if not click.get_current_context().params.get("as_json"):
        # Recordings are never observed, and an answer about all of them is whole.
        is_whole = not (since or until or wording.was_observed(found)) and source.hosts(hosts=hosts, limit=1)
        click.echo(empty if is_whole else wording.nothing_found(empty, found) if empty else wording.observed(found))
    elif (since or until) and found.get("observed", 1) < MOSTLY:
        click.echo(wording.observed(found), err=True)
