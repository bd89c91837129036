"""A copy of the hosts and GPUs beside the sealed files, whose readings are anonymous without it."""

import gzip
import logging
import zlib
from pathlib import Path
from typing import Any

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db import layout
from fleetview_collector.store.db.database import as_parameter, rows_of, scalar, transaction
from fleetview_core.util.folders import sync, write_atomically

log = logging.getLogger(__name__)

_TABLES = {
    "host": "FROM host ORDER BY host",
    "device": "FROM device ORDER BY gpu_key",
    # Without these, hosts that were retired would be expected again.
    "action": "FROM action WHERE kind = 'forget' ORDER BY id",
}


def save(cursor: Cursor, data: Path) -> None:
    with transaction(cursor):
        tables = {name: scalar(cursor, f"SELECT to_json(list(t)) FROM ({rows}) t") for name, rows in _TABLES.items()}
    document = {name: msgspec.Raw(rows or "[]") for name, rows in tables.items()}
    content = gzip.compress(msgspec.json.encode(document), 1, mtime=0)
    path = data / layout.INVENTORY
    if not path.exists() or path.read_bytes() != content:
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)
        sync(path.parent)


def catch_up(cursor: Cursor, data: Path) -> None:
    """Takes in the devices that a database has lost with its log, so that their keys are never given to others."""
    path = data / layout.INVENTORY
    try:
        copy = msgspec.json.decode(gzip.decompress(path.read_bytes()), type=dict[str, list[dict[str, Any]]])
    except FileNotFoundError:
        return
    except (OSError, EOFError, zlib.error, msgspec.DecodeError):
        log.error("%s is damaged, and was set aside in %s", path, data / "damaged")
        layout.move(path, data / "damaged" / path.name)
        return
    with transaction(cursor):
        cursor.execute(
            f"""INSERT INTO device BY NAME FROM {rows_of("device")} copy
            ANTI JOIN removed_host gone ON gone.host = copy.host AND copy.gpu_key <= gone.last_key
            ANTI JOIN device USING (gpu_key) ANTI JOIN device same USING (host, gpu)""",
            as_parameter(copy.get("device", [])),
        )
        cursor.execute(
            f"""INSERT INTO host BY NAME FROM {rows_of("host")}
            SEMI JOIN device USING (host) ANTI JOIN host USING (host)""",
            as_parameter(copy.get("host", [])),
        )
        cursor.execute(
            f"INSERT INTO action BY NAME FROM {rows_of('action')} ANTI JOIN action USING (id)",
            as_parameter(copy.get("action", [])),
        )
