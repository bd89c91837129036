"""Reads Xids as occurrences, and notes which job each came from."""

from collections.abc import Mapping
from typing import Any

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import xid_hits
from fleetview_analysis.fleet.xid_hits import ONE_OCCURRENCE, Hit
from fleetview_collector.store.db.database import OF_HOSTS, as_parameter, horizons_of, rows_of, transaction
from fleetview_collector.store.db.schema import RESOLVED_EVENTS
from fleetview_core.catalog.xids import details
from fleetview_core.model.facts import IMPORTED
from fleetview_core.util.times import FOREVER, MINUTE, Micros

# A process may first be listed just after it has crashed the GPU.
_LISTED_LATE = MINUTE
_CODED = "kind IN ('xid', 'sxid')"


def earliest_by_host(cursor: Cursor, since: Mapping[str, Micros] | None = None) -> dict[str, Micros]:
    """Each host's first Xid; or that of these hosts, among those that what happened `since` then can bear on."""
    if since is None:
        return dict(cursor.execute(f"SELECT host, min(ts) FROM driver_event WHERE {_CODED} GROUP BY host").fetchall())
    if not since:
        return {}
    joined, parameters = horizons_of("host", since)
    cursor.execute(
        f"""SELECT host, min(ts) FROM driver_event JOIN {joined} USING (host)
        WHERE {_CODED} AND last_ts >= horizon - {_LISTED_LATE} GROUP BY host""",
        parameters,
    )
    return dict(cursor.fetchall())


def find_owners(cursor: Cursor, since: dict[str, Micros]) -> list[dict[str, str | None]]:
    """Rows for `save_owners`."""
    joined, parameters = horizons_of("host", since)
    cursor.execute(
        f"""WITH event AS MATERIALIZED (
            SELECT e.host, id, ts, message, gpu_key FROM ({RESOLVED_EVENTS}) e
            JOIN {joined} h ON h.host = e.host JOIN device ON device.host = e.host AND device.gpu = e.gpu
            WHERE {_CODED} AND ts >= horizon AND source != '{IMPORTED}'
        ), listing AS MATERIALIZED (
            SELECT gpu_key, ts, body FROM snapshot SEMI JOIN event USING (gpu_key) WHERE topic = 'processes'
        )
        SELECT host, id, message, earlier.body, CASE WHEN later.ts - event.ts <= {_LISTED_LATE} THEN later.body END
        FROM event
        ASOF LEFT JOIN listing earlier ON earlier.gpu_key = event.gpu_key AND earlier.ts <= event.ts
        ASOF LEFT JOIN listing later ON later.gpu_key = event.gpu_key AND later.ts > event.ts""",
        parameters,
    )
    rows = []
    for host, event, message, *bodies in cursor.fetchall():
        listings: list[Any] = [msgspec.json.decode(body).get("list", []) if body else [] for body in bodies]
        job, user = xid_hits.owner_of(details(message).pid, listings)
        rows += [{"host": host, "id": event, "job": job, "user": user}] if job or user else []
    return rows


def save_owners(cursor: Cursor, rows: list[dict[str, str | None]]) -> None:
    new = rows_of("event_owner")
    with transaction(cursor):
        cursor.execute(
            f"DELETE FROM event_owner old USING {new} new WHERE old.host = new.host AND old.id = new.id",
            as_parameter(rows),
        )
        cursor.execute(f"INSERT INTO event_owner BY NAME FROM {new}", as_parameter(rows))


def read(
    cursor: Cursor, hosts: list[str] | None, since: Micros, until: Micros = FOREVER, recordings: bool = True
) -> list[Hit]:
    """Oldest first."""
    cursor.execute(
        f"""WITH line AS (
            SELECT host, gpu, pci, kind, code, source = '{IMPORTED}' AS imported, job, "user", ts, last_ts, count,
                nullif(nullif(regexp_extract(message, 'name=([^,]*)', 1), ''), '<unknown>') AS process
            FROM ({RESOLVED_EVENTS}) LEFT JOIN event_owner USING (host, id)
            WHERE {_CODED} AND {OF_HOSTS} AND last_ts >= $since AND ts <= $until AND ($recordings OR NOT imported)
        ), marked AS (
            SELECT *, hash(host, gpu, pci, kind, code, imported, job) AS alike,
                ts - lag(last_ts) OVER by_time > {ONE_OCCURRENCE}
                    OR process != lag(process IGNORE NULLS) OVER by_time AS starts
            FROM line WINDOW by_time AS (PARTITION BY alike ORDER BY ts, last_ts)
        ), numbered AS (
            SELECT *, count(*) FILTER (starts) OVER (PARTITION BY alike ORDER BY ts, last_ts) AS number FROM marked
        )
        SELECT host, gpu, pci, kind, code, min(ts), max(last_ts), sum(count), imported, job, min("user"), min(process)
        FROM numbered GROUP BY host, gpu, pci, kind, code, imported, job, number ORDER BY min(ts), host, gpu, code""",
        {"hosts": hosts, "since": since, "until": until, "recordings": recordings},
    )
    return [Hit(*row) for row in cursor.fetchall()]


def widespread_jobs(cursor: Cursor, jobs: list[str]) -> set[str]:
    """Those that were running at Xids on more than one host."""
    cursor.execute(
        """SELECT job FROM event_owner WHERE job IN (SELECT unnest(?::VARCHAR[]))
        GROUP BY job HAVING count(DISTINCT host) > 1""",
        [jobs],
    )
    return {job for (job,) in cursor.fetchall()}
