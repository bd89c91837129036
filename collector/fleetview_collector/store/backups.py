"""A data folder as one tar file, taken while the collector runs, and back."""

import contextlib
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db import migrations
from fleetview_collector.store.db.database import quoted, transaction
from fleetview_collector.store.db.layout import FILE_NAME
from fleetview_collector.store.samples import anomaly_files, sealed
from fleetview_core.util import lockfile
from fleetview_core.util.errors import FleetviewError

# The last entry, so that a backup that was cut short is known as such. It holds the checksum of each other one.
_MANIFEST = "backup.crc"


def gather(cursor: Cursor, data: Path, folder: Path) -> list[Path]:
    """Fills `folder` with one instant of the store, and lists its files. Sealed ones are linked, not copied."""
    name = f"backup_{os.urandom(4).hex()}"
    own = cursor.execute("SELECT current_database()").fetchall()[0][0]
    cursor.execute(f"ATTACH {quoted(folder / FILE_NAME)} AS {name}")
    try:
        with transaction(cursor):
            found = [file for rollups in (False, True) for file in sealed.listed(cursor, rollups=rollups)]
            # At once: retention does not wait for the copy.
            for path in (file.path for file in found if file.path.exists()):
                _link(path, folder / path.relative_to(data))
            for path in (data / anomaly_files.FOLDER / name for name in anomaly_files.listed(cursor)):
                with contextlib.suppress(FileNotFoundError):
                    _link(path, folder / path.relative_to(data))
            cursor.execute(f'COPY FROM DATABASE "{own}" TO {name}')
        # With a new id, agents describe themselves again, since the backup may predate that.
        cursor.execute(f"DELETE FROM {name}.meta WHERE key = 'store_id'")
    finally:
        cursor.execute(f"DETACH {name}")
    for path in (data / "collector.format", *data.glob("tokens/**/*"), *data.glob("reports/*/*")):
        if path.is_file():
            _link(path, folder / path.relative_to(data))
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    (folder / _MANIFEST).write_text("".join(f"{sealed.crc_of(path)} {path.relative_to(folder)}\n" for path in paths))
    return [*paths, folder / _MANIFEST]


def restore(archive: Path, data: Path) -> None:
    """`data` must be empty. It stays so unless the whole backup is sound."""
    if data.exists() and any(data.iterdir()):
        raise FleetviewError(f"{data} is not empty. Move it away, or give another folder with --data.")
    data.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryDirectory(dir=data, prefix="restoring-") as temporary:
        folder = Path(temporary)
        try:
            _unpack(archive, folder)
            listed = [line.split(" ", 1) for line in (folder / _MANIFEST).read_text().splitlines()]
            if not listed or any(str(sealed.crc_of(folder / name)) != crc for crc, name in listed):
                raise ValueError("a checksum is wrong")
        except (tarfile.TarError, EOFError, ValueError, FileNotFoundError) as error:
            why = "it is cut short" if isinstance(error, FileNotFoundError) else str(error).splitlines()[0].rstrip(":")
            raise FleetviewError(f"{archive} is not a sound fleetview backup: {why}.") from None
        lockfile.claim(folder, "collector", migrations.format_version()).close()
        (folder / _MANIFEST).unlink()
        owner = data.stat()
        for path in folder.rglob("*") if os.geteuid() == 0 else ():
            os.chown(path, owner.st_uid, owner.st_gid)
        for path in list(folder.iterdir()):
            path.rename(data / path.name)
    os.sync()


def _unpack(archive: Path, folder: Path) -> None:
    with tarfile.open(archive, "r|*") as entries:
        for entry in entries:
            target = (folder / entry.name).resolve()
            if not (
                entry.isfile() and target.is_relative_to(folder.resolve()) and (content := entries.extractfile(entry))
            ):
                raise ValueError("it holds something other than its own files")
            target.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            target.touch(0o600)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)


def _link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copy(source, target)
