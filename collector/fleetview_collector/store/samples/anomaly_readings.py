"""Every read of raw readings that the anomaly detector makes. Here a host is a number, and a GPU is its device key."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.anomalies.minutes import METRICS
from fleetview_collector.model.batch import Integers
from fleetview_collector.store.db.database import arrays_as, transaction
from fleetview_collector.store.db.schema import UNSEALED
from fleetview_collector.store.samples import sealed
from fleetview_core.model.facts import NO_GPU
from fleetview_core.util.times import MINUTE, Micros

ROWS_AT_ONCE = 200_000

_COLUMNS = ", ".join(f"{metric.key} / {metric.unit.per_column} AS {metric.column}" for metric in METRICS)
_WANTED = """
    JOIN wanted USING (gpu_key)
    WHERE imported = $imported AND ts >= $low AND ts < $high AND ts >= since AND ts < before
"""


class Source(NamedTuple):
    host: str
    imported: bool


class Wanted(NamedTuple):
    # By GPU id.
    keys: dict[str, int]
    since: Micros
    last: Micros


def earliest_new(cursor: Cursor, after: Micros, upto: Micros) -> dict[Source, Micros]:
    """The earliest time of which each source has a reading that arrived in this period."""
    cursor.execute(
        f"""SELECT host, imported, min(ts) FROM (
            SELECT gpu_key, imported, min(ts) AS ts FROM {UNSEALED} WHERE arrived > ? AND arrived <= ? GROUP BY ALL
        ) JOIN device USING (gpu_key) GROUP BY ALL""",
        [after, upto],
    )
    return {Source(host, imported): at for host, imported, at in cursor.fetchall()}


def finished_minutes(cursor: Cursor, hosts: Sequence[Wanted], imported: bool) -> Iterator[pl.DataFrame]:
    """Samples up to each host's newest minute, which may still be filling, in frames of bounded size."""
    rows = [
        (key, number, gpu != NO_GPU, host.since, host.last + 1)
        for number, host in enumerate(hosts)
        for gpu, key in host.keys.items()
    ]
    wanted = dict(zip(("gpu_key", "host", "is_gpu", "since", "before"), np.array(rows, np.int64).T, strict=True))
    period = {"imported": imported, "low": int(wanted["since"].min()), "high": int(wanted["before"].max())}
    with _readings(cursor, wanted, period["low"], period["high"]) as source:
        counts = cursor.execute(
            f"""SELECT grouping(host), coalesce(host, minute), count(*), max(minute)
            FROM (SELECT host, ts // {MINUTE} AS minute FROM {source} {_WANTED})
            GROUP BY GROUPING SETS (host, minute)""",
            period,
        ).fetchall()
    newest = np.zeros(len(hosts), np.int64)
    for by_minute, host, _, minute in counts:
        if not by_minute:
            newest[host] = minute
    wanted["before"] = newest[wanted["host"]] * MINUTE
    sizes = sorted((minute, count) for by_minute, minute, count, _ in counts if by_minute)
    for first, end in _periods(sizes[:-1]):
        with _readings(cursor, wanted, first * MINUTE, end * MINUTE) as source:
            query = f"SELECT host, CASE WHEN is_gpu = 1 THEN gpu_key END AS gpu, ts, {_COLUMNS} FROM {source} {_WANTED}"
            frame = pl.DataFrame(cursor.sql(query, params=period | {"low": first * MINUTE, "high": end * MINUTE}))
        if not frame.is_empty():
            yield frame


@contextlib.contextmanager
def _readings(cursor: Cursor, wanted: dict[str, Integers], since: Micros, until: Micros) -> Iterator[str]:
    keys = wanted["gpu_key"].tolist()
    with (
        transaction(cursor),
        arrays_as(cursor, "wanted", wanted),
        sealed.between(cursor, since, until, keys) as source,
    ):
        yield source


def _periods(sizes: list[tuple[int, int]]) -> list[list[int]]:
    periods: list[list[int]] = []
    rows = 0
    for minute, count in sizes:
        if not periods or rows + count > ROWS_AT_ONCE:
            periods.append([minute, minute])
            rows = 0
        periods[-1][1] = minute + 1
        rows += count
    return periods
