import os
from pathlib import Path

import click

from fleetview.support import options
from fleetview_core.util import times


@click.command("backup")
@click.argument("path", metavar="FILE", type=click.Path(path_type=Path))
@options.connection
def command(path: Path) -> None:
    """Save a running collector's data to one tar file.

    The file also holds the collector's tokens, so only you can read it. If FILE is a folder, the backup is written
    there with the time in its name. This needs the operator token. `fleetview restore` unpacks the file.

    \b
    fleetview backup /backup/fleetview.tar
    """
    client = options.client()
    if path.is_dir():
        path /= f"fleetview-{times.to_datetime(times.now()):%Y-%m-%dT%H%M%SZ}.tar"
    partial = path.with_name(f"{path.name}.partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            client.backup(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    click.echo(f"Wrote {path} ({path.stat().st_size / 2**20:,.1f} MiB).")
