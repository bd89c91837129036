import click

from fleetview.support import options, output
from fleetview_core import schemas
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import counted, printable
from fleetview_tui.render import common


@click.group("archive")
def command() -> None:
    """Check or update this collector's copy in the archive.

    The archive is a bucket or shared folder to which the collectors of several sites upload their history. A collector
    uses one when it is started with --archive.
    """


@command.command("sync")
@click.option("--afresh", is_flag=True, help="Upload everything again, for example to repair a damaged archive.")
@click.option("--restored", is_flag=True, help="After `fleetview restore`: keep what is archived, and continue.")
@options.as_json
@options.connection
def sync(afresh: bool, restored: bool, as_json: bool) -> None:
    """Upload all stored data now, and wait for it.

    The collector also does this by itself, every hour by default. This needs the operator token.
    """
    _show(options.client().archive_sync(afresh=afresh, restored=restored), as_json)


@command.command("status")
@options.as_json
@options.connection
def status(as_json: bool) -> None:
    """Show up to what time the archive is complete.

    The exit code is 1 while uploads are failing.
    """
    _show(options.client().archive_status(), as_json)


@command.command("stop")
@options.connection
def stop() -> None:
    """Confirm that this collector no longer archives.

    A collector keeps every reading that it has not uploaded, even after it is restarted without --archive. Run this
    after such a restart, so that old readings expire again.
    """
    options.client().archive_stop()
    click.echo("The collector no longer keeps readings for an archive.")


def _show(found: schemas.ArchiveStatus, as_json: bool) -> None:
    if as_json:
        output.show_json(found)
    else:
        reached = f"up to {common.since(found['as_of'], times.now())}" if found["as_of"] else "with nothing yet"
        waiting = f"; {counted(found['files_waiting'], 'file')} of readings to go" if found["files_waiting"] else ""
        click.echo(printable(f"Site {found['site']} is in {found['url']} {reached}{waiting}."))
    if found["error"]:
        raise FleetviewError(found["error"])
