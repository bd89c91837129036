"""Saves what the anomaly rules know of each host, so that late data and restarts cost a short replay."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.anomalies.state import LAYOUT, AnomalyState
from fleetview_analysis.anomalies.tracking import AnomalousPeriod
from fleetview_collector.store.db import feed
from fleetview_collector.store.db.database import (
    Database,
    as_parameter,
    get_meta,
    horizons_of,
    rows_of,
    scalar,
    set_meta,
    transaction,
)
from fleetview_collector.store.samples import anomaly_files
from fleetview_collector.store.samples.anomaly_readings import Source
from fleetview_collector.store.state import incidents
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_core.util.times import FOREVER, MINUTE, Micros

# The anomaly detector's name in the change feed.
CONSUMER = "anomalies"
# While this key of `meta` has a value, the stored incidents cannot be relied on.
INCIDENTS_LOST = "anomalies_incidents_lost"
# In minutes.
_KEPT_FOR = 60
_DECODER = msgspec.json.Decoder(AnomalousPeriod)
_MARKS = f"(SELECT host, imported, until AS mark FROM {rows_of('anomaly_checkpoint')})"


class Checkpoint(NamedTuple):
    source: Source
    state: AnomalyState
    lasting: bool


def watermark(database: Database, cursor: Cursor) -> Micros:
    """What arrived by then has been judged. A release that keeps other records starts afresh."""

    def start_afresh(writing: Cursor) -> None:
        with transaction(writing):
            writing.execute("DELETE FROM anomaly_checkpoint")
            set_meta(writing, "anomalies_layout", LAYOUT)
            feed.set_offset(writing, CONSUMER, 0)

    if get_meta(cursor, "anomalies_layout") != LAYOUT:
        database.write(start_afresh)
    return feed.offset(cursor, CONSUMER)


def rewind(database: Database, cursor: Cursor, minutes: Mapping[Source, int]) -> dict[Source, AnomalyState]:
    """Goes back to each source's last checkpoint before that minute, and forgets all that followed it."""
    states, sought = {source: AnomalyState() for source in minutes}, minutes
    while sought:
        cursor.execute(
            f"""SELECT host, imported, max(until), arg_max((gpu_keys, file, records), until) FROM anomaly_checkpoint
            JOIN {_MARKS} USING (host, imported) WHERE until <= mark GROUP BY ALL""",
            _marks(sought),
        )
        sought = {}
        for host, imported, until, (keys, file, records) in cursor.fetchall():
            if (records := anomaly_files.read(database.folder, file) if file else records) is None:
                sought[Source(host, imported)] = until - 1
            else:
                states[Source(host, imported)] = AnomalyState(tuple(keys), records, until)
    marks = {source: state.until for source, state in states.items()}
    # In this order, no checkpoint ever lacks the anomalies that ended before it.
    for table, condition in (("anomaly_checkpoint", "until > mark"), ("anomaly_stretch", "decided >= mark")):
        following = f"SELECT count(*) FROM {table} JOIN {_MARKS} USING (host, imported) WHERE {condition}"
        if marks and scalar(cursor, following, _marks(marks)):
            database.write(_delete, table, condition, marks)
    return states


def save(
    database: Database, checkpoints: Iterable[Checkpoint], ended: Iterable[tuple[Source, AnomalousPeriod]]
) -> None:
    rows: list[dict[str, Any]] = []
    for source, state, lasting in checkpoints:
        file, size = anomaly_files.write(database.folder, state.records)
        rows.append(
            source._asdict()
            | {"until": state.until, "lasting": lasting, "gpu_keys": state.gpus, "file": file, "bytes": size}
        )
    anomalies = [
        source._asdict() | {"decided": anomaly.decided, "stretch": msgspec.json.encode(anomaly).decode()}
        for source, anomaly in ended
    ]

    def commit(cursor: Cursor) -> None:
        with transaction(cursor):
            if rows:
                outdated = {Source(row["host"], row["imported"]): row["until"] - _KEPT_FOR for row in rows}
                _delete(cursor, "anomaly_checkpoint", "NOT lasting AND until < mark", outdated)
            for table, new in (("anomaly_stretch", anomalies), ("anomaly_checkpoint", rows)):
                if new:
                    cursor.execute(f"INSERT INTO {table} BY NAME FROM {rows_of(table)}", as_parameter(new))

    if rows or anomalies:
        database.write(commit)


def recent_past(
    cursor: Cursor, horizons: Mapping[str, Micros], imported: bool
) -> tuple[dict[str, list[AnomalousPeriod]], list[StoredIncident]]:
    """Each host's ended anomalies, and the incidents, from its horizon on.

    A horizon is moved back until neither crosses it, so the anomalies make exactly these incidents.
    """
    anomalies: dict[str, list[AnomalousPeriod]] = {}
    stored: dict[str, list[StoredIncident]] = {}
    while horizons:
        ended, known = _from_horizons(cursor, horizons, imported)
        moved = {}
        for host, horizon in horizons.items():
            anomalies[host], stored[host] = ended[host], known[host]
            starts = [one.incident.opened for one in known[host] if not one.retracted]
            if (earliest := min([horizon, *starts, *(one.opened for one in ended[host])])) < horizon:
                moved[host] = earliest
        horizons = moved
    return anomalies, [one for own in stored.values() for one in own]


def _from_horizons(
    cursor: Cursor, horizons: Mapping[str, Micros], imported: bool
) -> tuple[defaultdict[str, list[AnomalousPeriod]], defaultdict[str, list[StoredIncident]]]:
    ended, known = defaultdict(list), defaultdict(list)
    (joined, parameters), low = horizons_of("host", horizons), min(horizons.values())
    cursor.execute(
        f"""SELECT host, stretch FROM anomaly_stretch JOIN {joined} USING (host)
        WHERE imported = {imported} AND decided >= {low // MINUTE:d} AND decided >= horizon // {MINUTE}""",
        parameters,
    )
    for host, anomaly in cursor.fetchall():
        ended[host].append(_DECODER.decode(anomaly))
    clauses = f"""JOIN {joined} USING (host) WHERE job = '{CONSUMER}' AND imported = {imported}
        AND greatest(opened, coalesce(closed, {FOREVER})) >= horizon ORDER BY opened, id"""
    for one in incidents.select(cursor, clauses, parameters):
        known[one.incident.host].append(one)
    return ended, known


def _marks(minutes: Mapping[Source, int]) -> dict[str, object]:
    return as_parameter([source._asdict() | {"until": minute} for source, minute in minutes.items()])


def _delete(cursor: Cursor, table: str, condition: str, minutes: Mapping[Source, int]) -> None:
    cursor.execute(
        f"""DELETE FROM {table} USING {_MARKS} marks
        WHERE {table}.host = marks.host AND {table}.imported = marks.imported AND {condition}""",
        _marks(minutes),
    )
