"""Writes readings to the wide table: one row per GPU per reading, however its parts and repeats arrive."""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.model.batch import Floats, Integers, same_reading_within
from fleetview_collector.model.latest import LatestReadings
from fleetview_collector.store.db.database import arrays_as, fetch_floats
from fleetview_collector.store.samples import run_marks, sealed
from fleetview_core.catalog.metrics import METRICS
from fleetview_core.util.times import MINUTE, Micros

KEY, TIME, STEP, IMPORTED, BATCH = range(5)


@dataclass
class Table:
    # One row of KEY, TIME, STEP, IMPORTED and BATCH for each row of `values`.
    head: Integers
    values: Floats

    def __len__(self) -> int:
        return len(self.head)

    def take(self, rows: Integers) -> "Table":
        return Table(self.head[rows], self.values[rows])

    def sorted(self) -> "Table":
        return self.take(np.lexsort((self.head[:, TIME], self.head[:, KEY])))


@dataclass
class Written:
    # The rows that are new or have gained values, by key and time.
    rows: Table
    new: int
    # The keys of those that did not simply follow their GPU's newest reading.
    late_keys: list[int]


def concatenate(tables: list[Table]) -> Table:
    return Table(np.concatenate([table.head for table in tables]), np.concatenate([table.values for table in tables]))


def write(cursor: Cursor, incoming: Table, latest: LatestReadings, arrived: Micros) -> Written:
    table = incoming.sorted()
    keys, times = table.head[:, KEY], table.head[:, TIME]
    # A file's rows are readings as they stand, however close.
    within = np.where(table.head[:, IMPORTED], 0, same_reading_within(table.head[:, STEP]))  # type: ignore[arg-type]
    close = (keys[1:] == keys[:-1]) & (np.diff(times) <= np.maximum(within[1:], within[:-1]))
    doubtful = (times <= latest.highest[keys] + within) | np.append(close, False) | np.append(False, close)
    new, late_keys, replaces = len(table), [], np.zeros(len(table), bool)
    is_late = replaces
    if doubtful.any():
        rows = np.flatnonzero(doubtful)
        merged, replaced = _merge(cursor, table.take(rows), within[rows], bool(close.any()))
        table = concatenate([merged, table.take(np.flatnonzero(~doubtful))])
        order = np.lexsort((table.head[:, TIME], table.head[:, KEY]))
        table, replaces, is_late = table.take(order), order < replaced, order < len(merged)
        new, late_keys = len(table) - replaced, np.unique(merged.head[:, KEY]).tolist()
    if len(table):
        keys, times, steps, imported, _ = table.head.T
        follows = run_marks.follows(latest, keys, times, steps, imported, table.values)
        follows[is_late] = np.nan
        columns = {"gpu_key": keys, "ts": times, "step": steps, "imported": imported, "replaces": replaces}
        values = dict(zip((metric.key for metric in METRICS), np.ascontiguousarray(table.values.T), strict=True))
        with arrays_as(cursor, "incoming", {**columns, "follows": follows, **values}):
            cursor.execute(f"INSERT INTO reading BY NAME SELECT *, {arrived:d} AS arrived FROM incoming")
    return Written(table, new, late_keys)


def _merge(cursor: Cursor, incoming: Table, within: Integers, any_close: bool) -> tuple[Table, int]:
    """The rows to insert, of which so many come first and replace a stored row. An unfrozen one is deleted."""
    stored = _stored_near(cursor, incoming, int(within.max()))
    if not (len(stored) or any_close):
        return incoming, 0
    table = concatenate([stored, incoming])
    head, values = table.head.tolist(), table.values
    # By key: the time and row of each reading so far.
    readings: defaultdict[int, list[tuple[Micros, int]]] = defaultdict(list)
    for row in range(len(stored)):
        readings[head[row][KEY]].append((head[row][TIME], row))
    changed: set[int] = set()
    joined: set[tuple[int, int]] = set()
    for row, tolerance in enumerate(within.tolist(), len(stored)):
        key, at, _, _, batch = head[row]
        known = readings[key]
        near = known[bisect_left(known, (at - tolerance, 0)) : bisect_left(known, (at + tolerance + 1, 0))]
        # Only the nearest: parts of one reading have no other reading between them.
        for other_at, other in sorted(near, key=lambda reading: abs(reading[0] - at))[:1]:
            # Near but not at the same time, a different value or a second row of one request is another reading.
            if other_at == at or not ((other, batch) in joined or (np.abs(values[other] - values[row]) > 0).any()):
                gained = np.isnan(values[other]) & ~np.isnan(values[row])
                if gained.any():
                    values[other, gained] = values[row, gained]
                    table.head[other, BATCH] = batch
                    changed.add(other)
                joined.add((other, batch))
                break
        else:
            insort(known, (at, row))
            changed.add(row)
            joined.add((row, batch))
    rows = np.array(sorted(changed), np.int64)
    outdated = table.head[rows[rows < len(stored)]]
    if len(outdated):
        with arrays_as(cursor, "outdated", {"gpu_key": outdated[:, KEY], "ts": outdated[:, TIME]}):
            cursor.execute(
                """DELETE FROM reading USING outdated
                WHERE reading.gpu_key = outdated.gpu_key AND reading.ts = outdated.ts AND reading.ts BETWEEN ? AND ?""",
                [int(outdated[:, TIME].min()), int(outdated[:, TIME].max())],
            )
    return table.take(rows), len(outdated)


def _stored_near(cursor: Cursor, incoming: Table, within: Micros) -> Table:
    keys, times = incoming.head[:, KEY], incoming.head[:, TIME]
    starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (np.diff(times) > 10 * MINUTE)))
    ends = np.append(starts[1:], len(keys)) - 1
    wanted = {"gpu_key": keys[starts], "since": times[starts] - within, "until": times[ends] + within}
    period = int(times.min()) - within, int(times.max()) + within
    with arrays_as(cursor, "wanted", wanted), sealed.between(cursor, *period, keys[starts].tolist()) as source:
        cursor.execute(
            f"""SELECT gpu_key, ts, step, imported, -1, {", ".join(metric.key for metric in METRICS)}
            FROM {source} reading SEMI JOIN wanted ON reading.gpu_key = wanted.gpu_key AND ts BETWEEN since AND until
            WHERE ts BETWEEN {period[0]} AND {period[1]} ORDER BY gpu_key, ts""",
        )
        found = fetch_floats(cursor)
    return Table(found[:, :5].astype(np.int64), found[:, 5:])
