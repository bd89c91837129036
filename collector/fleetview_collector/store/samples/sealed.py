"""Reads readings wherever they are: new, frozen, or sealed in Parquet files."""

import contextlib
import glob
import logging
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import duckdb
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db import schema
from fleetview_collector.store.db.database import quoted
from fleetview_core.catalog.components import GPU, ComponentKind
from fleetview_core.catalog.metrics import METRICS, Use, keys_for
from fleetview_core.util.times import MINUTE, Micros

log = logging.getLogger(__name__)

# A file holds the devices of one shard, so that sorting it, reading one GPU and merging late data all stay small.
SHARD_KEYS = 1024
ROLLUP_STEP = 5 * MINUTE
ROLLED_UP = keys_for(Use.LONG_CHART, METRICS)
COLUMNS = ", ".join(("gpu_key", "ts", "step", "imported", *(metric.key for metric in METRICS)))
# The kind of component in a sealed file.
KIND = f"coalesce(kind, '{GPU.name}')"


class SetAside(Exception):
    """A damaged file stopped a read. Without it, the same read can succeed."""


class File(NamedTuple):
    path: Path
    size: int
    crc: int

    def is_sound(self) -> bool:
        try:
            return self.path.stat().st_size == self.size and crc_of(self.path) == self.crc
        except FileNotFoundError:
            return False

    def set_aside(self) -> None:
        """A missing file leaves an empty one, so that `status` can name it too."""
        aside = self.path.parents[2] / "damaged" / self.path.name
        aside.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self.path.rename(aside)
        aside.touch()
        log.error("%s is damaged or missing, and was set aside in %s", self.path, aside.parent)


def crc_of(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def path_of(data: Path, name: str, rollup: bool) -> Path:
    return data / "sealed" / f"{name}{'.rollup' * rollup}.parquet"


def discard(cursor: Cursor, names: Iterable[str], rollups: Iterable[bool] = (False, True)) -> None:
    """Allows these files to be deleted whenever they are not listed."""
    paths = [f"{name}{'.rollup' * rollup}.parquet" for name in names for rollup in rollups]
    cursor.execute("INSERT INTO discarded_file SELECT unnest(?::VARCHAR[])", [paths])


def keep(cursor: Cursor, names: Iterable[str]) -> None:
    """Takes that back."""
    cursor.execute(
        "DELETE FROM discarded_file WHERE split_part(path, '.', 1) IN (SELECT unnest(?::VARCHAR[]))", [list(names)]
    )


def listed(cursor: Cursor, condition: str = "true", rollups: bool = False) -> list[File]:
    figures = "rollup_bytes, rollup_crc" if rollups else "bytes, crc"
    kept = "rollup_bytes > 0" if rollups else "raw"
    cursor.execute(f"SELECT here.folder(), name, {figures} FROM sealed_file WHERE {kept} AND ({condition})")
    return [File(path_of(Path(data), name, rollups), size, crc) for data, name, size, crc in cursor.fetchall()]


def files(
    cursor: Cursor,
    since: Micros,
    until: Micros,
    keys: Iterable[int] | None,
    rollups: bool = False,
    kind: ComponentKind = GPU,
) -> list[File]:
    """Those that are there, and may hold these devices' readings of this period."""
    shards = (
        "" if keys is None else f" AND shard IN ({', '.join(map(str, {-1, *(key // SHARD_KEYS for key in keys)}))})"
    )
    found = listed(cursor, f"until >= {since:d} AND since <= {until:d}{shards} AND {KIND} = '{kind.name}'", rollups)
    return [file for file in found if file.path.exists()]


def parquet(paths: Iterable[Path], alike: bool = False) -> str:
    """Files of readings differ once a release adds a metric."""
    return f"read_parquet({_patterns(paths)}, union_by_name = {not alike}, hive_partitioning = false)"


def _patterns(paths: Iterable[Path]) -> str:
    # A folder's name may hold what a pattern would.
    return f"[{', '.join(quoted(glob.escape(str(path))) for path in paths)}]"


def rollups_in(found: list[File], keys: list[str]) -> str:
    """A metric that is newer than a file is empty in it."""
    names = ("gpu_key", "ts", "step", *keys, *(f"{key}_count" for key in keys))
    columns = ", ".join(f"'{name}': {{name: '{name}', type: 'BIGINT', default_value: NULL}}" for name in names)
    paths = _patterns(file.path for file in found)
    return f"read_parquet({paths}, hive_partitioning = false, schema = MAP {{{columns}}})"


def every_reading(found: list[File], newer: tuple[str, ...] = ("reading", "frozen_reading")) -> str:
    """SQL for each reading once. `newer` are tables, newest first, whose rows may replace those after them."""
    parts = [f"SELECT {COLUMNS} FROM {newer[0]}"]
    older = [*newer[1:], *([parquet(file.path for file in found)] if found else [])]
    for position, table in enumerate(older, 1):
        replacing = " UNION ALL ".join(f"SELECT gpu_key, ts FROM {name} WHERE replaces" for name in newer[:position])
        columns = COLUMNS if table in newer else "*"
        parts.append(f"SELECT {columns} FROM {table} ANTI JOIN ({replacing}) USING (gpu_key, ts)")
    return f"({' UNION ALL BY NAME '.join(parts)})"


def every_reading_of(kind: ComponentKind, found: list[File]) -> str:
    if kind == GPU:
        return every_reading(found)
    sources = [*schema.reading_tables(kind), *([parquet(file.path for file in found)] if found else [])]
    return f"({' UNION ALL BY NAME '.join(f'FROM {source}' for source in sources)})"


def set_aside_damaged(found: list[File]) -> list[File]:
    damaged = [file for file in found if not file.is_sound()]
    for file in damaged:
        file.set_aside()
    return damaged


@contextlib.contextmanager
def watching(found: list[File]) -> Iterator[None]:
    """Around a read of these files."""
    try:
        yield
    except (duckdb.Error, UnicodeDecodeError) as error:
        if not (damaged := set_aside_damaged(found)):
            raise
        raise SetAside(f"{damaged[0].path.name} is damaged, and was set aside") from error


@contextlib.contextmanager
def between(
    cursor: Cursor, since: Micros, until: Micros, keys: Iterable[int] | None, kind: ComponentKind = GPU
) -> Iterator[str]:
    """SQL for a table with at least those readings. Use it within one transaction, or a seal may pass in between."""
    found = files(cursor, since, until, keys, kind=kind)
    with watching(found):
        yield every_reading_of(kind, found)
