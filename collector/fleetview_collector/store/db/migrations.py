"""Brings a data folder from the format of an earlier release to this one's."""

from collections.abc import Callable

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db import schema
from fleetview_core.util.errors import FleetviewError

# The step from format 1 to 2 comes first. New tables and columns need none.
STEPS: list[Callable[[Cursor], object]] = []


def format_version() -> int:
    return 1 + len(STEPS)


def is_new(cursor: Cursor) -> bool:
    return not cursor.execute("SELECT 1 FROM duckdb_tables() WHERE table_name = 'meta'").fetchall()


def migrate(cursor: Cursor) -> None:
    """The caller holds a transaction, so a crash leaves the earlier format whole."""
    new = is_new(cursor)
    stored = [] if new else cursor.execute("SELECT value FROM meta WHERE key = 'format'").fetchall()
    version = format_version() if new else int(stored[0][0]) if stored else 1
    if version > format_version():
        raise FleetviewError(
            f"The database is in format {version}, which is newer than this release. Upgrade fleetview."
        )
    for step in STEPS[version - 1 :]:
        step(cursor)
    schema.create(cursor)
    if not stored or version < format_version():
        cursor.execute("DELETE FROM meta WHERE key = 'format'")
        cursor.execute("INSERT INTO meta (key, value) VALUES ('format', ?)", [str(format_version())])
