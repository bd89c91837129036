"""Brings a data folder from the format of an earlier release to this one's."""

from collections.abc import Callable

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db import schema
from fleetview_core.util.errors import FleetviewError


def _add_change_feed(cursor: Cursor) -> None:
    """Format 1 found new data by its time of arrival alone. What the detectors had not yet read goes into the feed."""
    schema.create(cursor)
    unread = "arrived > coalesce((SELECT value::BIGINT FROM meta WHERE key = '{}_upto'), 0)"
    cursor.execute(
        f"""INSERT INTO change BY NAME SELECT seq, kind, list(host) AS hosts, list(earliest) AS earliest FROM (
            SELECT max(arrived) AS seq, kind, host, min(ts) AS earliest FROM (
                SELECT arrived, if(imported, 'recorded-readings', 'readings') AS kind, host, ts
                FROM {schema.UNSEALED} JOIN device USING (gpu_key) WHERE {unread.format("anomalies")}
                UNION ALL SELECT arrived, 'events', host, ts FROM driver_event WHERE {unread.format("xids")}
                UNION ALL SELECT arrived, topic, host, ts FROM snapshot JOIN device USING (gpu_key)
                WHERE topic IN ('config', 'processes') AND {unread.format("xids")}
            ) GROUP BY ALL
        ) GROUP BY seq, kind"""
    )
    # Format 1 had these two decisions only in its sentences.
    cursor.execute(
        """UPDATE incident SET episode = json_merge_patch(episode, '{"close_reason":"expectation-changed"}')
        WHERE cause = 'config-drift' AND contains(episode, 'Closed because the baseline, the host')"""
    )
    cursor.execute(
        """UPDATE action SET detail = json_object('renamed_to', comment[12:])
        WHERE kind = 'forget' AND author = 'fleetview' AND starts_with(comment, 'Renamed to ')"""
    )


# The step from format 1 to 2 comes first. New tables and columns need none.
STEPS: list[Callable[[Cursor], object]] = [_add_change_feed]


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
