from pathlib import Path

import click

from fleetview.support import extras, options


@click.command("restore")
@click.argument("archive", metavar="FILE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@options.data
@options.config
def command(archive: Path) -> None:
    """Unpack a backup into an empty data folder.

    FILE is a tar file from `fleetview backup`. Run this on the collector's machine, and then start the collector with
    the same --data.

    \b
    fleetview restore /backup/fleetview.tar --data /var/lib/fleetview
    """
    data = Path(options.settings().collector.data)
    extras.require_server()
    from fleetview_collector.store import backups

    backups.restore(archive, data)
    click.echo(f"Restored to {data}. Start the collector with --data {data}.")
