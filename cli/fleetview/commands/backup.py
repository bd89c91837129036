import os
from pathlib import Path

import click

from fleetview.support import options
from fleetview_core.util import times


@click.command("backup")
@click.argument("path", metavar="FILE", type=click.Path(path_type=Path))
@options.connection
def command(path: Path) -> None:
    """Copy a running collector's whole store to one tar file.

    The file holds the tokens too, and only you can read it. Given a folder, the file is named by the time.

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
