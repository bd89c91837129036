"""What housekeeping asks of the sealed files and of the readings that wait to be sealed."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db import feed
from fleetview_collector.store.db.database import scalar
from fleetview_collector.store.samples import sealed, state_runs
from fleetview_collector.store.state import anomaly_state
from fleetview_core.util.times import HOUR, MINUTE, Micros

LONGEST_UNSEALED, MOST_UNSEALED_ROWS = 65 * MINUTE, 30_000_000


def is_seal_due(cursor: Cursor, now: Micros, quiet: Micros) -> bool:
    """An hour is sealed once no late reading of it has come for `quiet`."""
    cursor.execute(
        "SELECT count(*), count(*) FILTER (ts < $hour), min(arrived), max(arrived) FILTER (ts < $hour) FROM reading",
        {"hour": now // HOUR * HOUR},
    )
    rows, of_past_hours, first, straggler = cursor.fetchall()[0]
    if rows and (rows >= MOST_UNSEALED_ROWS or now - first >= LONGEST_UNSEALED):
        return True
    return bool(of_past_hours * 2 > rows and now - straggler >= quiet)


def is_frozen_analysed(cursor: Cursor) -> bool:
    """Analysis finds new readings by their arrival, which sealed ones do not keep."""
    arrived = scalar(cursor, "SELECT max(arrived) FROM frozen_reading") or 0
    return all(feed.offset(cursor, consumer) >= arrived for consumer in (state_runs.CONSUMER, anomaly_state.CONSUMER))


def sealed_totals(cursor: Cursor) -> dict[str, int]:
    cursor.execute("SELECT count(*), coalesce(sum(readings), 0), coalesce(sum(bytes), 0) FROM sealed_file WHERE raw")
    return dict(zip(("files", "readings", "bytes"), cursor.fetchall()[0], strict=True))


def unlist(cursor: Cursor, file: sealed.File) -> None:
    name = f"{file.path.parent.name}/{file.path.name.partition('.')[0]}"
    gone = "rollup_bytes = 0" if ".rollup" in file.path.name else "raw = false"
    cursor.execute(f"UPDATE sealed_file SET {gone} WHERE name = ?", [name])
