import click

from fleetview.support import options, output
from fleetview_core import schemas
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import counted, printable
from fleetview_tui.render import common


@click.group("archive")
def command() -> None:
    """A collector's share of the archive that several sites keep."""


@command.command("sync")
@click.option("--afresh", is_flag=True, help="Trust nothing uploaded before, as when the archive is damaged.")
@click.option("--restored", is_flag=True, help="After a restore: keep what the archive has, and carry on from there.")
@options.as_json
@options.connection
def sync(afresh: bool, restored: bool, as_json: bool) -> None:
    """Seal and upload everything acknowledged so far, and return when it is there.

    The collector does this by itself every hour.
    """
    _show(options.client().archive_sync(afresh=afresh, restored=restored), as_json)


@command.command("status")
@options.as_json
@options.connection
def status(as_json: bool) -> None:
    """How far the archive has come. Exits with 1 while uploads fail."""
    _show(options.client().archive_status(), as_json)


@command.command("stop")
@options.connection
def stop() -> None:
    """Tell a collector that now runs without --archive that this is meant, so that its readings expire again."""
    options.client().archive_stop()
    click.echo("It no longer keeps readings for an archive.")


def _show(found: schemas.ArchiveStatus, as_json: bool) -> None:
    if as_json:
        output.show_json(found)
    else:
        reached = f"up to {common.since(found['as_of'], times.now())}" if found["as_of"] else "with nothing yet"
        waiting = f"; {counted(found['files_waiting'], 'file')} of readings to go" if found["files_waiting"] else ""
        click.echo(printable(f"Site {found['site']} is in {found['url']} {reached}{waiting}."))
    if found["error"]:
        raise FleetviewError(found["error"])
