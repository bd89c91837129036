"""Lets old readings go, by age and by a disk budget."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db.database import Database, scalar, transaction
from fleetview_collector.store.db.layout import FILE_NAME, UNKNOWN, move
from fleetview_collector.store.samples import sealed
from fleetview_core.config.settings import RetentionSettings
from fleetview_core.util.times import MINUTE, SECOND, Micros


class Due(NamedTuple):
    """By name: the sealed files that keep only their rollups, and those that go altogether."""

    thinned: list[str]
    dropped: list[str]
    # The bytes that are over the budget even so.
    over: int


def raw_cutoff(kept: RetentionSettings, now: Micros) -> Micros:
    return now - round(kept.samples * SECOND)


def due(cursor: Cursor, data: Path, kept: RetentionSettings, now: Micros, is_archiving: bool = False) -> Due:
    """Ages count from arrival, and what waits for the archive stays."""
    over = sum(path.stat().st_size for path in (data / FILE_NAME, data / f"{FILE_NAME}.wal") if path.exists())
    over += scalar(cursor, "SELECT coalesce(sum(raw::INTEGER * bytes + rollup_bytes), 0) FROM sealed_file")
    over += scalar(cursor, "SELECT coalesce(sum(bytes), 0) FROM anomaly_checkpoint")
    over -= round(kept.disk_gib * 2**30)
    free = "NOT raw OR name IN (FROM archived_file)" if is_archiving else "true"
    chosen = []
    for size, which, before in (
        ("bytes", "raw AND bytes > 0", raw_cutoff(kept, now)),
        ("rollup_bytes", "true", now - round(max(kept.samples, kept.rollups) * SECOND)),
    ):
        # Oldest first, for as long as the rest is over the budget.
        older = f"sum({size}) OVER (ORDER BY arrived, since, name) - {size}"
        files = cursor.execute(
            f"SELECT name, {size} FROM sealed_file WHERE {which} AND ({free}) "
            + (f"QUALIFY arrived < {before:d} OR {older} < {over:d}" if over > 0 else f"AND arrived < {before:d}")
        ).fetchall()
        chosen.append([name for name, _ in files])
        over -= sum(freed for _, freed in files)
    return Due(chosen[0], chosen[1], max(0, over))


def expire(cursor: Cursor, files: Due, raw_before: Micros) -> None:
    with transaction(cursor):
        sealed.discard(cursor, files.dropped)
        sealed.discard(cursor, files.thinned, rollups=[False])
        cursor.execute("DELETE FROM sealed_file WHERE name IN (SELECT unnest(?::VARCHAR[]))", [files.dropped])
        cursor.execute(
            "UPDATE sealed_file SET raw = false WHERE name IN (SELECT unnest(?::VARCHAR[]))", [files.thinned]
        )
    # Each host keeps the one that was in force at that time.
    cursor.execute(
        """DELETE FROM anomaly_checkpoint old USING (
            SELECT host, max(until) AS until FROM anomaly_checkpoint WHERE NOT imported AND until < ? GROUP BY ALL
        ) last WHERE NOT imported AND old.host = last.host AND old.until < last.until""",
        [raw_before // MINUTE],
    )


def listed_among(cursor: Cursor, condition: str) -> set[sealed.File]:
    return {file for rollups in (False, True) for file in sealed.listed(cursor, condition, rollups)}


def discarded(cursor: Cursor, data: Path) -> set[Path]:
    """The files that have expired, been rewritten or been left by a crash."""
    paths = {data / "sealed" / path for (path,) in cursor.execute("FROM discarded_file").fetchall()}
    if not paths:
        return paths
    wanted = listed_among(cursor, "name IN (SELECT split_part(path, '.', 1) FROM discarded_file)")
    return paths - {file.path for file in wanted}


def unknown(cursor: Cursor, day: Path) -> set[Path]:
    """The files in one day's folder that nothing accounts for."""
    found = {f"{day.name}/{name}" for name in os.listdir(day) if name.endswith(".parquet")}  # noqa: PTH208
    cursor.execute(
        """WITH own AS (FROM sealed_file WHERE name BETWEEN $day || '/' AND $day || '0')
        SELECT name || '.parquet' FROM own WHERE raw
        UNION ALL SELECT name || '.rollup.parquet' FROM own WHERE rollup_bytes > 0
        UNION ALL FROM discarded_file WHERE starts_with(path, $day)""",
        {"day": day.name},
    )
    return {day.parent / path for path in found.difference(path for (path,) in cursor.fetchall())}


def remove(database: Database, paths: set[Path]) -> None:
    if not paths:
        return
    for path in paths:
        path.unlink(missing_ok=True)
    _remove_empty_folders(paths)
    gone = [f"{path.parent.name}/{path.name}" for path in paths]
    database.write(
        lambda cursor: cursor.execute("DELETE FROM discarded_file WHERE path IN (SELECT unnest(?::VARCHAR[]))", [gone])
    )


def set_aside(data: Path, paths: set[Path]) -> None:
    for path in paths:
        move(path, data / UNKNOWN / path.parent.name / path.name)
    _remove_empty_folders(paths)


def _remove_empty_folders(paths: set[Path]) -> None:
    for folder in {path.parent for path in paths}:
        with contextlib.suppress(OSError):
            folder.rmdir()
