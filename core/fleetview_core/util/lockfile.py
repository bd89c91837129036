"""Taking a folder for one process, after checking that this release understands what is in it."""

import fcntl
from pathlib import Path
from typing import IO

from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.folders import write_atomically


def claim(folder: Path, owner: str, format_version: int) -> IO[bytes]:
    """The folder is the caller's until the returned file is closed or the process ends."""
    marker = folder / f"{owner}.format"
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        found = marker.read_text(errors="replace").strip() if marker.exists() else None
        if found not in (None, *map(str, range(1, format_version + 1))):
            raise FleetviewError(
                f"{folder} is in format {found!r}, and this release reads formats up to {format_version}. "
                "Nothing was changed. Upgrade fleetview, or use another folder."
            )
        lock = (folder / f"{owner}.lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise FleetviewError(f"Another {owner} is using {folder}. Stop it, or use another folder.") from None
        # Before any migration, so that an earlier release never opens a folder that is half way through one.
        if found != str(format_version):
            write_atomically(marker, b"%d\n" % format_version)
    except OSError as error:
        raise FleetviewError(f"Cannot use {folder} as the {owner}'s folder: {error.strerror}.") from None
    return lock
