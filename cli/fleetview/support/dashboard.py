"""Opens the dashboard, or prints the status where there is no terminal."""

import contextlib
import sys
import time

import click

from fleetview.support import status
from fleetview_core.client.collector import Client
from fleetview_core.client.multi_site import MultiSiteClient
from fleetview_core.util import times

_CHECK_SECONDS = 1


def open_or_print(client: Client, keep_running: bool = False, theme: str | None = None, at: str | None = None) -> None:
    if sys.stdin.isatty() and sys.stdout.isatty():
        from fleetview_tui.app.dashboard import Dashboard

        # A wrong URL or token is better reported at the prompt than behind a blank screen.
        client.status()
        Dashboard(client, theme, times.parse_moment(at, times.now()) if at else None).run()
    elif keep_running:
        click.echo(f"Serving at {client.url}. With no terminal for the dashboard, changes are printed. Ctrl-C stops.")
        with contextlib.suppress(KeyboardInterrupt):
            _print_changes(client)
    else:
        status.print_status(client.status(at=at), client.url)


def open_sites(sites: MultiSiteClient, site: str | None, theme: str | None, at: str | None) -> None:
    """On one site, or on the list of them all. The dashboard opens even if none answers."""
    client = None if site is None else sites.client(site)
    if sys.stdin.isatty() and sys.stdout.isatty():
        from fleetview_tui.app.multi_site import SitesDashboard

        SitesDashboard(sites, site, theme, times.parse_moment(at, times.now()) if at else None).run()
    elif client:
        status.print_status(client.status(at=at), client.url)
    else:
        status.print_sites(sites.status(at=at), as_json=False)


def _print_changes(client: Client) -> None:
    shown = None
    while True:
        current = client.status()
        summary = (current["gpus"], [(problem["cause"], problem["hosts"]) for problem in current["problems"]])
        if summary != shown:
            click.echo()
            status.print_status(current, client.url)
        shown = summary
        time.sleep(_CHECK_SECONDS)
