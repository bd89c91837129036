"""Saves what the anomaly rules know of each host, so that late data and restarts cost a short replay."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec
import polars as pl
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.anomalies.state import LAYOUT, AnomalyState
from fleetview_analysis.anomalies.tracking import AnomalousPeriod
from fleetview_collector.store.db import feed
from fleetview_collector.store.db.database import as_parameter, get_meta, rows_of, set_meta, transaction
from fleetview_collector.store.samples.anomaly_readings import Source
from fleetview_core.util.times import Micros

# The anomaly detector's name in the change feed.
CONSUMER = "anomalies"
# In minutes.
_KEPT_FOR = 60
_DECODER = msgspec.json.Decoder(AnomalousPeriod)
_MARKS = f"(SELECT host, imported, until AS mark FROM {rows_of('anomaly_checkpoint')})"


class _Stream:
    """DuckDB needs pyarrow to read a polars frame, but not to read its stream."""

    def __init__(self, frame: pl.DataFrame) -> None:
        self.__arrow_c_stream__ = frame.__arrow_c_stream__


def watermark(cursor: Cursor) -> Micros:
    """What arrived by then has been judged. A release that keeps other records starts afresh."""
    if get_meta(cursor, "anomalies_layout") != LAYOUT:
        with transaction(cursor):
            cursor.execute("DELETE FROM anomaly_checkpoint")
            set_meta(cursor, "anomalies_layout", LAYOUT)
            feed.set_offset(cursor, CONSUMER, 0)
    return feed.offset(cursor, CONSUMER)


def rewind(cursor: Cursor, minutes: Mapping[Source, int]) -> dict[Source, AnomalyState]:
    """Goes back to each source's last checkpoint before that minute, and forgets all that followed it."""
    memories = {source: AnomalyState() for source in minutes}
    if not minutes:
        return memories
    with transaction(cursor):
        _delete(cursor, "anomaly_checkpoint", "until > mark", minutes)
        latest = cursor.execute(
            f"""SELECT host, imported, max(until) FROM anomaly_checkpoint
            JOIN {_MARKS} USING (host, imported) GROUP BY ALL""",
            _marks(minutes),
        ).fetchall()
        if marks := {Source(host, imported): until for host, imported, until in latest}:
            cursor.execute(
                f"""SELECT host, imported, gpu_keys, records, until FROM anomaly_checkpoint
                JOIN {_MARKS} USING (host, imported) WHERE until = mark AND until >= $low""",
                _marks(marks) | {"low": min(marks.values())},
            )
            for host, imported, keys, records, until in cursor.fetchall():
                memories[Source(host, imported)] = AnomalyState(tuple(keys), records, until)
        _delete(cursor, "anomaly_stretch", "decided >= mark", {source: one.until for source, one in memories.items()})
    return memories


def save(
    cursor: Cursor,
    checkpoints: Iterable[tuple[Source, AnomalyState, bool]],
    ended: Iterable[tuple[Source, AnomalousPeriod]],
) -> None:
    """Each checkpoint comes with whether it is to last."""
    saved = [(*source, one.until, lasting, list(one.gpus), one.records) for source, one, lasting in checkpoints]
    anomalies = [
        source._asdict() | {"decided": anomaly.decided, "stretch": msgspec.json.encode(anomaly).decode()}
        for source, anomaly in ended
    ]
    with transaction(cursor):
        if anomalies:
            cursor.execute(f"INSERT INTO anomaly_stretch FROM {rows_of('anomaly_stretch')}", as_parameter(anomalies))
        if saved:
            outdated = {Source(host, imported): until - _KEPT_FOR for host, imported, until, *_ in saved}
            _delete(cursor, "anomaly_checkpoint", "NOT lasting AND until < mark", outdated)
            frame = pl.DataFrame(saved, ["host", "imported", "until", "lasting", "gpu_keys", "records"], orient="row")
            cursor.register("saved", _Stream(frame))
            cursor.execute("INSERT INTO anomaly_checkpoint BY NAME FROM saved")
            cursor.unregister("saved")


def ended_anomalies(cursor: Cursor, hosts: list[str], imported: bool) -> defaultdict[str, list[AnomalousPeriod]]:
    found = defaultdict(list)
    cursor.execute(
        "SELECT host, stretch FROM anomaly_stretch WHERE imported = ? AND host IN (SELECT unnest(?::VARCHAR[]))",
        [imported, hosts],
    )
    for host, anomaly in cursor.fetchall():
        found[host].append(_DECODER.decode(anomaly))
    return found


def _marks(minutes: Mapping[Source, int]) -> dict[str, object]:
    return as_parameter([source._asdict() | {"until": minute} for source, minute in minutes.items()])


def _delete(cursor: Cursor, table: str, condition: str, minutes: Mapping[Source, int]) -> None:
    cursor.execute(
        f"""DELETE FROM {table} USING {_MARKS} marks
        WHERE {table}.host = marks.host AND {table}.imported = marks.imported AND {condition}""",
        _marks(minutes),
    )
