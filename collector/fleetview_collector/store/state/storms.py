"""Folds a storm of driver events into a few rows with counts.

In each minute, the first lines of one code on one device are rows of their own. The rest are counted in one row for
each meaning and process, and once those are many too, in one for each meaning. `folded_line` holds a hash of each
counted line, so that a line counts once however it is batched and however often it is sent.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from hashlib import blake2b

import msgspec
import numpy as np
from duckdb import DuckDBPyConnection as Cursor
from msgspec.structs import replace

from fleetview_analysis.model.clocks import CLOCK_AHEAD
from fleetview_collector.model.batch import MAX_CLOCK_LEAD, Integers
from fleetview_collector.store.db.database import arrays_as, as_parameter, get_meta, rows_of, set_meta, transaction
from fleetview_collector.store.db.schema import MILESTONE_KINDS
from fleetview_core.catalog.events import MILESTONES, EventKind
from fleetview_core.catalog.xids import details
from fleetview_core.model.facts import IMPORTED, DriverEvent, stable_id
from fleetview_core.parsers.kernel import repeats
from fleetview_core.parsers.kernel.repeats import ROWS_PER_MINUTE
from fleetview_core.util.times import MINUTE, Micros

Logged = tuple[str, DriverEvent]
# Host, kind, code, device and minute.
_Slot = tuple[str, str, int | None, str | None, int]
_SLOT = f"host, kind, code, coalesce(pci, gpu), ts // {MINUTE}"

# Files are folded by their parser. The kernel's line replaces an event from NVML, which therefore stays a row.
_NEVER_FOLDED = (IMPORTED, "nvml")
# Ends the id of a row that counts lines.
_FOLDED = "+"
_STORED_AT_ONCE = 50_000


def earliest_arrival(events: Sequence[Logged]) -> Micros:
    """No earlier copy of these events arrived before this, so that a commit need not search older rows."""
    # A file may be dated anew, and an agent dates its boot anew at every start.
    if any(event.source == IMPORTED or event.kind in MILESTONES for _, event in events):
        return 0
    return min(event.at for _, event in events) - 2 * MAX_CLOCK_LEAD


def fold(cursor: Cursor, events: Sequence[Logged], arrived: Micros) -> tuple[list[Logged], int]:
    """Counts a storm's lines. Returns the events that are rows of their own, and how many rows it has changed."""
    own, distinct = [], dict[tuple[str, str], Logged]()
    for one in events:
        host, event = one
        if event.source in _NEVER_FOLDED or not repeats.is_countable(event.kind, event.code):
            own.append(one)
        elif distinct.setdefault((host, event.id), one)[1].count < event.count:
            distinct[host, event.id] = one
    if not distinct:
        return own, 0
    lines = sorted(distinct.values(), key=lambda one: one[1].at)
    hashes, rows = _hashes(lines), _Rows(cursor, lines, own)
    stored, counted, counts = _stored(cursor, lines), _counted(cursor, lines, hashes), [0] * len(lines)
    for number, (host, event) in enumerate(lines):
        before = counted.get(number, 0)
        if (host, event.id) in stored or (not before and rows.take_own(host, event)):
            own.append((host, event))
        elif event.count > before:
            counts[number] = event.count - before
            rows.count(host, event, event.count - before)
    if not any(counts):
        return own, 0
    _note_counted(cursor, lines, hashes, counts)
    return own, rows.save(cursor, arrived)


def _hashes(lines: list[Logged]) -> Integers:
    digests = [blake2b(f"{host} {event.id}".encode(), digest_size=8).digest() for host, event in lines]
    return np.frombuffer(b"".join(digests), "<i8")


def _stored(cursor: Cursor, lines: list[Logged]) -> set[tuple[str, str]]:
    """The host and id of those that are rows."""
    cursor.execute(
        f"""SELECT host, id FROM driver_event WHERE arrived >= {earliest_arrival(lines):d}
        AND id IN (SELECT unnest(from_json(?, '["TEXT"]')))""",
        [msgspec.json.encode([event.id for _, event in lines]).decode()],
    )
    return set(cursor.fetchall())


def _counted(cursor: Cursor, lines: list[Logged], hashes: Integers) -> dict[int, int]:
    """By position among the lines, which are in order of time: the count that it has been sent with before."""
    first, last = lines[0][1].at - CLOCK_AHEAD, lines[-1][1].at + CLOCK_AHEAD
    with arrays_as(cursor, "sent", {"hash": hashes, "number": np.arange(len(lines))}):
        cursor.execute(
            f"""SELECT number, sum(count) FROM (FROM folded_line WHERE ts BETWEEN {first:d} AND {last:d})
            JOIN sent USING (hash) GROUP BY number"""
        )
        return dict(cursor.fetchall())


def _note_counted(cursor: Cursor, lines: list[Logged], hashes: Integers, counts: list[int]) -> None:
    with arrays_as(cursor, "sent", {"hash": hashes, "ts": [event.at for _, event in lines], "count": counts}):
        cursor.execute("INSERT INTO folded_line BY NAME FROM sent WHERE count > 0")


class _Rows:
    """The rows of the minutes that one commit's lines fall in."""

    def __init__(self, cursor: Cursor, lines: list[Logged], others: list[Logged]) -> None:
        self._period = lines[0][1].at // MINUTE * MINUTE, (lines[-1][1].at // MINUTE + 1) * MINUTE - 1
        self._own = defaultdict[_Slot, int](int)
        self._folded = defaultdict[_Slot, set[str]](set)
        # By host. A line after a restart, or after an operator's word, is no repeat of one before it.
        self._breaks = defaultdict[str, list[Micros]](list)
        self._by_likeness: dict[object, DriverEvent] = {}
        self._added: dict[tuple[str, str], DriverEvent] = {}
        cursor.execute(
            f"""SELECT {_SLOT}, count(*), list(id) FILTER (suffix(id, '{_FOLDED}')),
                list(ts) FILTER (kind IN ({MILESTONE_KINDS}))
            FROM (
                FROM driver_event WHERE ts BETWEEN {self._period[0]:d} AND {self._period[1]:d}
                    AND source != '{IMPORTED}' AND host IN (SELECT unnest($hosts))
            ) GROUP BY ALL
            UNION ALL SELECT unnest(hosts), kind, NULL, NULL, 0, 0, NULL, [ts] FROM action
            WHERE kind = 'resolve' AND ts BETWEEN {self._period[0]:d} AND {self._period[1]:d}""",
            {"hosts": list({host for host, _ in lines})},
        )
        for *slot, rows, folded, breaks in cursor.fetchall():
            self._own[tuple(slot)] = rows - len(folded or ())
            self._folded[tuple(slot)].update(folded or ())
            self._breaks[slot[0]] += breaks or ()
        for host, event in others:
            self._breaks[host] += [event.at] if event.kind in MILESTONES and event.source != IMPORTED else ()
        for breaks in self._breaks.values():
            breaks.sort()

    def take_own(self, host: str, event: DriverEvent) -> bool:
        slot = host, event.kind, event.code, event.pci or event.gpu, event.at // MINUTE
        self._own[slot] += 1
        return self._own[slot] <= ROWS_PER_MINUTE

    def count(self, host: str, event: DriverEvent, lines: int) -> None:
        """Takes lines in order of time."""
        slot = host, event.kind, event.code, event.pci or event.gpu, event.at // MINUTE
        said, breaks = details(event.message), self._breaks[host]
        passed = bisect_right(breaks, event.at)
        after = max(breaks[passed - 1] if passed else 0, slot[-1] * MINUTE)
        likeness = slot, after, repeats.meaning(event.kind, event.message, said)
        row = self._by_likeness.get((likeness, said.pid))
        if row is None:
            stored, shared = self._folded[slot], (str(event.kind), *slot[2:4], *likeness[1:])
            key = stable_id(*shared, said.pid) + _FOLDED
            if key not in stored and len(stored) >= ROWS_PER_MINUTE:
                key = stable_id(*shared, None) + _FOLDED
            stored.add(key)
            row = self._added.get((host, key)) or replace(event, id=key, count=0)
            self._by_likeness[likeness, said.pid] = self._added[host, key] = row
        row.count, row.last = row.count + lines, max(row.last, event.last)

    def save(self, cursor: Cursor, arrived: Micros) -> int:
        cursor.execute(
            f"""MERGE INTO driver_event old USING {rows_of("driver_event")} new
            ON old.host = new.host AND old.id = new.id AND old.ts BETWEEN {self._period[0]:d} AND {self._period[1]:d}
            WHEN MATCHED THEN UPDATE SET count = old.count + new.count, ts = least(old.ts, new.ts),
                last_ts = greatest(old.last_ts, new.last_ts), message = if(new.ts < old.ts, new.message, old.message),
                arrived = greatest(old.arrived, new.arrived)
            WHEN NOT MATCHED THEN INSERT BY NAME""",
            as_parameter([as_row(host, row, arrived) for (host, _), row in self._added.items()]),
        )
        return len(self._added)


def as_row(host: str, event: DriverEvent, arrived: Micros) -> dict[str, object]:
    return (
        {"host": host, "id": event.id, "kind": event.kind, "gpu": event.gpu, "pci": event.pci, "message": event.message}
        | {"source": event.source, "ts": event.at, "last_ts": event.last, "code": event.code, "count": event.count}
        | {"arrived": arrived}
    )


def fold_stored(cursor: Cursor) -> None:
    """Folds the storms that an earlier release stored one row a line. It carries on after an interruption."""
    if get_meta(cursor, "storms_folded"):
        return
    cursor.execute(
        f"""CREATE OR REPLACE TEMP TABLE surplus AS
        SELECT host, id, ts, arrived, (row_number() OVER (ORDER BY host, ts) - 1) // {_STORED_AT_ONCE} AS piece FROM (
            SELECT host, id, ts, arrived, kind, code FROM driver_event
            WHERE source NOT IN {_NEVER_FOLDED} AND NOT suffix(id, '{_FOLDED}')
            QUALIFY row_number() OVER (PARTITION BY {_SLOT} ORDER BY ts, id) > {ROWS_PER_MINUTE}
        ) WHERE list_contains($countable, concat(kind, code))""",
        {"countable": _countable_codes(cursor)},
    )
    pieces = cursor.execute("SELECT piece, host, min(ts), max(ts), max(arrived) FROM surplus GROUP BY ALL ORDER BY ALL")
    for piece, host, first, last, arrived in pieces.fetchall():
        with transaction(cursor):
            _fold_piece(cursor, f"(FROM surplus WHERE piece = {piece:d})", host, first, last, arrived)
    cursor.execute("DROP TABLE surplus")
    set_meta(cursor, "storms_folded", 1)


def _countable_codes(cursor: Cursor) -> list[str]:
    codes = cursor.execute("SELECT DISTINCT kind, code, concat(kind, code) FROM driver_event").fetchall()
    return [both for kind, code, both in codes if repeats.is_countable(kind, code)] or [""]


def _fold_piece(cursor: Cursor, piece: str, host: str, first: Micros, last: Micros, arrived: Micros) -> None:
    period = f"host = $host AND ts BETWEEN {first:d} AND {last:d}"
    chosen, of_host = f"host = $host AND id IN (SELECT id FROM {piece} WHERE host = $host)", {"host": host}
    cursor.execute(
        f"""CREATE OR REPLACE TEMP TABLE removed AS FROM driver_event WHERE {period} AND {chosen}""", of_host
    )
    cursor.execute(f"DELETE FROM driver_event WHERE {period} AND {chosen}", of_host)
    cursor.execute("SELECT id, ts, last_ts, kind, message, code, pci, gpu, count, source FROM removed ORDER BY ts")
    lines = [
        (host, DriverEvent(key, at, end, EventKind(kind), *rest)) for key, at, end, kind, *rest in cursor.fetchall()
    ]
    rows = _Rows(cursor, lines, [])
    for _, event in lines:
        rows.count(host, event, event.count)
    rows.save(cursor, arrived)
    _note_counted(cursor, lines, _hashes(lines), [event.count for _, event in lines])
    # The process lists may have expired, so a row takes the job of its first line.
    cursor.execute(
        f"""INSERT INTO event_owner BY NAME SELECT DISTINCT ON (new.id) owner.* REPLACE (new.id AS id)
        FROM (FROM driver_event WHERE {period} AND suffix(id, '{_FOLDED}')) new
        ANTI JOIN event_owner USING (host, id) JOIN removed USING (host, ts, message)
        JOIN event_owner owner ON owner.host = removed.host AND owner.id = removed.id""",
        of_host,
    )
    cursor.execute(f"DELETE FROM event_owner WHERE {chosen}", of_host)
    cursor.execute("DROP TABLE removed")
