"""Keeps each GPU's availability intervals."""

from collections import defaultdict
from typing import NamedTuple

import polars as pl
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.availability import intervals
from fleetview_analysis.availability.intervals import Interval
from fleetview_collector.store.db.database import OF_HOSTS, as_parameter, horizons_of, rows_of
from fleetview_core.schemas import GpuState
from fleetview_core.util.times import Micros


class Update(NamedTuple):
    """By host: the intervals that replace its stored ones from its horizon on."""

    intervals: dict[str, list[Interval]]
    horizons: dict[str, Micros]


def compare(cursor: Cursor, fresh: dict[str, list[Interval]], horizons: dict[str, Micros]) -> Update:
    """Leaves out the hosts whose intervals have not changed."""
    stored = defaultdict(list)
    joined, parameters = horizons_of("host", {host: horizons[host] for host in fresh})
    cursor.execute(
        f"""SELECT host, {", ".join(Interval._fields)} FROM availability JOIN {joined} USING (host)
        WHERE until >= horizon""",
        parameters,
    )
    for host, *row in cursor.fetchall():
        stored[host].append(Interval(*row))
    spliced = {host: intervals.spliced(stored[host], found, horizons[host]) for host, found in fresh.items()}
    changed = {host: found for host, found in spliced.items() if set(found) != set(stored[host])}
    return Update(changed, {host: horizons[host] for host in changed})


def save(cursor: Cursor, update: Update) -> None:
    if not update.horizons:
        return
    rows = [{"host": host, **one._asdict()} for host, found in update.intervals.items() for one in found]
    joined, parameters = horizons_of("host", update.horizons)
    cursor.execute(
        f"DELETE FROM availability old USING {joined} h WHERE old.host = h.host AND until >= horizon", parameters
    )
    cursor.execute(f"INSERT INTO availability BY NAME FROM {rows_of('availability')}", as_parameter(rows))


def frame(
    cursor: Cursor, hosts: list[str] | None, since: Micros, until: Micros, site: str | None = None
) -> pl.DataFrame:
    """The intervals that touch the period, each with its pool and model."""
    return pl.DataFrame(
        cursor.sql(
            f"""SELECT availability.*, pool, coalesce(device.model, usual.model) AS model, $site::VARCHAR AS site
            FROM availability JOIN host USING (host) LEFT JOIN device USING (host, gpu)
            LEFT JOIN (SELECT host, mode(model) AS model FROM device GROUP BY host) usual USING (host)
            WHERE {OF_HOSTS} AND until > $since AND since < $until""",
            params={"hosts": hosts, "since": since, "until": until, "site": site},
        )
    )


def states_at(cursor: Cursor, hosts: list[str] | None, at: Micros) -> dict[str, dict[str, GpuState]]:
    """By host and GPU."""
    found: defaultdict[str, dict[str, GpuState]] = defaultdict(dict)
    cursor.execute(
        f"SELECT host, gpu, state FROM availability WHERE {OF_HOSTS} AND since <= $at AND until > $at",
        {"hosts": hosts, "at": at},
    )
    for host, gpu, state in cursor.fetchall():
        found[host][gpu] = state
    return dict(found)
