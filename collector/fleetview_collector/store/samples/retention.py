"""Lets old readings go, by age and by a disk budget. Events, incidents, configuration and availability always stay."""

import contextlib
from pathlib import Path

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db.database import scalar, transaction
from fleetview_collector.store.db.layout import FILE_NAME, UNKNOWN, move
from fleetview_collector.store.samples import sealed
from fleetview_core.config.settings import RetentionSettings
from fleetview_core.util.times import MINUTE, SECOND, Micros


def expire(cursor: Cursor, data: Path, kept: RetentionSettings, now: Micros, is_archiving: bool = False) -> int:
    """Ages count from arrival, and what waits for the archive stays. Returns the bytes still over the budget."""
    raw_before, rollups_before = (
        now - round(seconds * SECOND) for seconds in (kept.samples, max(kept.samples, kept.rollups))
    )
    files = cursor.execute(
        """SELECT name, arrived, raw::INTEGER * bytes, rollup_bytes, ? AND raw AND name NOT IN (FROM archived_file)
        FROM sealed_file ORDER BY arrived, since""",
        [is_archiving],
    ).fetchall()
    over = sum(path.stat().st_size for path in (data / FILE_NAME, data / f"{FILE_NAME}.wal") if path.exists()) - round(
        kept.disk_gib * 2**30
    )
    over += scalar(cursor, "SELECT coalesce(sum(bytes), 0) FROM anomaly_checkpoint")
    over += sum(raw + rollup for _, _, raw, rollup, _ in files)
    files = [file[:-1] for file in files if not file[-1]]
    thinned, dropped = [], []
    for name, arrived, size, _ in files:
        if size and (arrived < raw_before or over > 0):
            thinned.append(name)
            over -= size
    for name, arrived, _, size in files:
        if arrived < rollups_before or over > 0:
            dropped.append(name)
            over -= size
    if thinned or dropped:
        with transaction(cursor):
            sealed.discard(cursor, dropped)
            sealed.discard(cursor, thinned, rollups=[False])
            cursor.execute("DELETE FROM sealed_file WHERE name IN (SELECT unnest(?::VARCHAR[]))", [dropped])
            cursor.execute("UPDATE sealed_file SET raw = false WHERE name IN (SELECT unnest(?::VARCHAR[]))", [thinned])
        _expire_what_goes_with_readings(cursor, raw_before)
    return max(0, over)


def _expire_what_goes_with_readings(cursor: Cursor, before: Micros) -> None:
    """Each keeps the one that was in force at that time."""
    cursor.execute(
        """DELETE FROM snapshot old USING (
            SELECT gpu_key, max(ts) AS ts FROM snapshot WHERE topic = 'processes' AND arrived < $before GROUP BY ALL
        ) last WHERE topic = 'processes' AND arrived < $before AND old.gpu_key = last.gpu_key AND old.ts < last.ts""",
        {"before": before},
    )
    cursor.execute(
        """DELETE FROM anomaly_checkpoint old USING (
            SELECT host, max(until) AS until FROM anomaly_checkpoint WHERE NOT imported AND until < ? GROUP BY ALL
        ) last WHERE NOT imported AND old.host = last.host AND old.until < last.until""",
        [before // MINUTE],
    )


def unlisted(cursor: Cursor, data: Path) -> tuple[set[Path], set[Path]]:
    """The files that have expired, been rewritten or been left by a crash; and those that nothing accounts for."""
    wanted = {file.path for rollups in (False, True) for file in sealed.listed(cursor, rollups=rollups)}
    discarded = {data / "sealed" / path for (path,) in cursor.execute("FROM discarded_file").fetchall()}
    return discarded - wanted, set(data.glob("sealed/*/*.parquet")) - wanted - discarded


def remove(cursor: Cursor, paths: set[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
    _remove_empty_folders(paths)
    if paths:
        gone = [f"{path.parent.name}/{path.name}" for path in paths]
        cursor.execute("DELETE FROM discarded_file WHERE path IN (SELECT unnest(?::VARCHAR[]))", [gone])


def set_aside(data: Path, paths: set[Path]) -> None:
    for path in paths:
        move(path, data / UNKNOWN / path.parent.name / path.name)
    _remove_empty_folders(paths)


def _remove_empty_folders(paths: set[Path]) -> None:
    for folder in {path.parent for path in paths}:
        with contextlib.suppress(OSError):
            folder.rmdir()
