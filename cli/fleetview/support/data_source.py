"""Where a command reads its data: from a collector or, with --archive, from the archive."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from fleetview.support import extras, options
from fleetview_core.client.collector import Client
from fleetview_core.model import sites
from fleetview_core.util import times
from fleetview_core.util.text import printable

if TYPE_CHECKING:
    from fleetview_collector.archive.reader import Archive
    from fleetview_collector.archive.workers import Progress

# Only the flag counts here. As a setting, `archive.url` says where a collector writes.
archive_options = options.combined(
    options.setting(
        "archive.url", "--archive", metavar="URL", help="Read this archive of several sites instead of a collector."
    ),
    options.setting(
        "archive.scheduler", "--scheduler", metavar="ADDRESS", help="With --archive, do the work on this Dask cluster."
    ),
)


def is_archive() -> bool:
    given = options.flags()
    if "archive.scheduler" in given and "archive.url" not in given:
        raise click.UsageError("--scheduler needs --archive.")
    if "url" in given and "archive.url" in given:
        raise click.UsageError("Give --url or --archive, not both.")
    return "archive.url" in given


def connect() -> "Client | Archive":
    return open_archive() if is_archive() else options.client()


def is_behind(source: "Client | Archive") -> bool:
    return not isinstance(source, Client) and bool(sites.behind(source.ends, times.to_iso(times.now())))


def open_archive() -> "Archive":
    extras.require_cluster()
    from fleetview_collector.archive.reader import Archive
    from fleetview_collector.archive.workers import Workers

    context, own = click.get_current_context(), options.settings().archive
    workers = Workers(own.scheduler, context.with_resource(_progress_bar()))
    context.call_on_close(workers.close)
    opened, now = Archive(own.url or "", workers, options.flags().get("site")), times.now()
    since = times.parse_moment(context.params["since"], now) if context.params.get("since") else 0
    until = min(now, times.parse_end(context.params.get("until") or "now", since, now))
    # The normal upload delay is worth a warning too, if it is over a tenth of the period.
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
            # The bar must be gone before the answer is printed.
            bar.start() if done < total else bar.stop()

    try:
        yield show
    finally:
        if sys.stderr.isatty():
            bar.stop()
