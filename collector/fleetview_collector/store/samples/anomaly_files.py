"""Keeps the records of each anomaly checkpoint in a file of its own, which a row of `anomaly_checkpoint` names.

DuckDB now and then rewrites a table whole, and ingest would wait for longer the more checkpoints the table held.
The files are not synced. One that a power cut damages is noticed, and the checkpoint before it serves.
"""

import os
import re
import secrets
from pathlib import Path

from duckdb import DuckDBPyConnection as Cursor
from zlib_ng import zlib_ng

FOLDER = "anomalies"
_NAME = re.compile(r"[0-9a-f]{24}")


def write(data: Path, records: bytes) -> tuple[str, int]:
    """Returns the file's name and size."""
    path = data / FOLDER / secrets.token_hex(12)
    path.parent.mkdir(exist_ok=True)
    return path.name, path.write_bytes(zlib_ng.compress(records, 1))


def read(data: Path, name: str) -> bytes | None:
    """None if it is missing or damaged."""
    try:
        return zlib_ng.decompress((data / FOLDER / name).read_bytes())
    except (FileNotFoundError, zlib_ng.error):  # type: ignore[misc]
        return None


def listed(cursor: Cursor) -> list[str]:
    return [name for (name,) in cursor.execute("SELECT file FROM anomaly_checkpoint WHERE file NOTNULL").fetchall()]


def remove_unlisted(cursor: Cursor, data: Path) -> None:
    """For the thread that writes them, since a new file is not listed yet."""
    if (folder := data / FOLDER).exists():
        for name in filter(_NAME.fullmatch, set(os.listdir(folder)).difference(listed(cursor))):  # noqa: PTH208
            (folder / name).unlink(missing_ok=True)
