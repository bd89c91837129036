"""Reads Xids as occurrences, and notes which job each came from."""

from bisect import bisect_right
from collections.abc import Mapping

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import xid_hits
from fleetview_analysis.fleet.xid_hits import ONE_OCCURRENCE, Hit
from fleetview_collector.store.db.database import OF_HOSTS, as_parameter, horizons_of, rows_of, transaction
from fleetview_collector.store.db.schema import resolved
from fleetview_core.catalog.xids import details
from fleetview_core.model.facts import IMPORTED
from fleetview_core.util.times import DAY, FOREVER, MINUTE, Micros

# A process may first be listed just after it has crashed the GPU.
_LISTED_LATE = MINUTE
_CODED = "kind IN ('xid', 'sxid')"


def earliest_by_host(cursor: Cursor, since: Mapping[str, Micros]) -> dict[str, Micros]:
    """Each of these hosts' first Xid, among those that what happened `since` then can bear on."""
    if not since:
        return {}
    joined, parameters = horizons_of("host", since)
    cursor.execute(
        f"""SELECT host, min(ts) FROM driver_event JOIN {joined} USING (host)
        WHERE {_CODED} AND last_ts >= {min(since.values()) - _LISTED_LATE:d} AND last_ts >= horizon - {_LISTED_LATE}
        GROUP BY host""",
        parameters,
    )
    return dict(cursor.fetchall())


def find_owners(cursor: Cursor, since: dict[str, Micros]) -> list[dict[str, object]]:
    """Rows for `save_owners`."""
    joined, parameters = horizons_of("host", since)
    cursor.execute(
        f"""WITH own AS MATERIALIZED (
            SELECT driver_event.* FROM driver_event JOIN {joined} USING (host)
            WHERE {_CODED} AND ts >= {min(since.values()):d} AND ts >= horizon AND source != '{IMPORTED}'
        ) SELECT gpu_key, host, id, ts, message FROM ({resolved("own")}) JOIN device USING (host, gpu)
        ORDER BY ts DESC""",
        parameters,
    )
    events, rows = cursor.fetchall(), list[dict[str, object]]()
    listings = _process_lists(cursor, {key: at for key, _, _, at, _ in events})
    for key, host, event, at, message in events:
        own = listings.get(key, [])
        after = bisect_right(own, at, key=lambda listing: listing[0])
        bodies = [own[after - 1][1] if after else "{}"]
        bodies += [body for listed, body in own[after : after + 1] if listed - at <= _LISTED_LATE]
        job, user = xid_hits.owner_of(details(message).pid, [msgspec.json.decode(b).get("list", []) for b in bodies])
        rows += [{"host": host, "id": event, "logged": at, "job": job, "user": user}] if job or user else []
    return rows


def _process_lists(cursor: Cursor, since: Mapping[int, Micros]) -> dict[int, list[tuple[Micros, str]]]:
    """By device key, oldest first, from the one in force at its time on. It looks no further back than it must."""
    found: dict[int, list[tuple[Micros, str]]] = {}
    for reach in (DAY, 30 * DAY, FOREVER):
        wanted = {key: at for key, at in since.items() if key not in found or found[key][0][0] > at}
        if not wanted:
            break
        cursor.execute(
            f"""SELECT gpu_key, list((ts, body) ORDER BY ts, body) FROM snapshot
            WHERE topic = 'processes' AND ts >= {min(wanted.values()) - reach:d}
                AND gpu_key IN ({", ".join(map(str, wanted))}) GROUP BY gpu_key"""
        )
        found |= cursor.fetchall()
    return found


def save_owners(cursor: Cursor, rows: list[dict[str, object]]) -> None:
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
        f"""WITH own AS MATERIALIZED (
            FROM driver_event WHERE {_CODED} AND {OF_HOSTS} AND last_ts >= $since AND ts <= $until
                AND ($recordings OR source != '{IMPORTED}')
        ), line AS (
            SELECT host, gpu, pci, kind, code, source = '{IMPORTED}' AS imported, job, "user", ts, last_ts, count,
                nullif(nullif(regexp_extract(message, 'name=([^,]*)', 1), ''), '<unknown>') AS process
            FROM ({resolved("own")}) LEFT JOIN event_owner USING (host, id)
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
    if not jobs:
        return set()
    cursor.execute(
        """SELECT job FROM event_owner WHERE job IN (SELECT unnest(?::VARCHAR[]))
        GROUP BY job HAVING count(DISTINCT host) > 1""",
        [jobs],
    )
    return {job for (job,) in cursor.fetchall()}
