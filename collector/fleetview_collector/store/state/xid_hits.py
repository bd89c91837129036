"""Reads Xids as occurrences, and notes which job each came from."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import xid_hits
from fleetview_analysis.fleet.xid_hits import ONE_OCCURRENCE, Hit
from fleetview_collector.store.db.database import OF_HOSTS, among, as_parameter, horizons_of, rows_of, transaction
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


def find_owners(cursor: Cursor, since: dict[str, Micros]) -> Iterator[list[dict[str, object]]]:
    """Rows for `save_owners`, a week at a time, since a year's process lists do not fit in memory."""
    joined, parameters = horizons_of("host", since)
    cursor.execute(
        f"""WITH own AS MATERIALIZED (
            SELECT driver_event.* FROM driver_event JOIN {joined} USING (host)
            WHERE {_CODED} AND ts >= {min(since.values()):d} AND ts >= horizon AND source != '{IMPORTED}'
        ) SELECT ts, gpu_key, host, id, message FROM ({resolved("own")}) JOIN device USING (host, gpu)
        ORDER BY ts DESC""",
        parameters,
    )
    for _, week in groupby(cursor.fetchall(), lambda event: event[0] // (7 * DAY)):
        events, rows = list(week), list[dict[str, object]]()
        listings = _process_lists(cursor, {key for _, key, *_ in events}, events[-1][0], events[0][0] + _LISTED_LATE)
        for at, key, host, event, message in events:
            own = listings[key]
            after = bisect_right(own, at, key=lambda listing: listing[0])
            bodies = [own[after - 1][1] if after else "{}"]
            bodies += [body for listed, body in own[after : after + 1] if listed - at <= _LISTED_LATE]
            processes = [msgspec.json.decode(body).get("list", []) for body in bodies]
            job, user = xid_hits.owner_of(details(message).pid, processes)
            rows += [{"host": host, "id": event, "logged": at, "job": job, "user": user}] if job or user else []
        if rows:
            yield rows


def _process_lists(cursor: Cursor, keys: set[int], since: Micros, until: Micros) -> dict[int, list[tuple[Micros, str]]]:
    """By device key, oldest first, from the one in force at `since` on. It looks no further back than it must."""

    def lists_of(devices: set[int]) -> str:
        return f"FROM snapshot WHERE topic = 'processes' AND {among('gpu_key', devices)}"

    found = defaultdict[int, list[tuple[Micros, str]]](list)
    for reach in (DAY, 30 * DAY, FOREVER):
        if wanted := keys - found.keys():
            cursor.execute(
                f"""SELECT gpu_key, max(ts), arg_max(body, ts) {lists_of(wanted)}
                AND ts < {since:d} AND ts >= {since - reach:d} GROUP BY gpu_key"""
            )
            found.update({key: [(at, body)] for key, at, body in cursor.fetchall()})
    cursor.execute(
        f"SELECT gpu_key, ts, body {lists_of(keys)} AND ts BETWEEN {since:d} AND {until:d} ORDER BY ts, body"
    )
    for key, at, body in cursor.fetchall():
        found[key].append((at, body))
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
