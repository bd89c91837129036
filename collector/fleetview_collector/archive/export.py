"""Turns the collector's store into the archive's files."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import polars as pl
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.archive.layout import WHOLE, Manifest, Part, SampleFile
from fleetview_collector.archive.tables import TABLES, Table
from fleetview_collector.store.db import schema
from fleetview_collector.store.db.database import quoted, scalar, transaction
from fleetview_collector.store.samples import sealed
from fleetview_collector.store.samples.sealed import SHARD_KEYS
from fleetview_core.catalog.components import GPU, KINDS, ComponentKind
from fleetview_core.model.facts import stable_id
from fleetview_core.util.times import FOREVER, Micros

_GROUP_ROWS = 32_768


class HostRecord(msgspec.Struct):
    """What only the running collector knows of a host."""

    host: str
    first_seen: Micros | None
    last_seen: Micros | None
    departed: Micros | None
    retired: frozenset[str]


_HOST_NOW = (
    '[{"host": "TEXT", "first_seen": "BIGINT", "last_seen": "BIGINT", "departed": "BIGINT", "retired": "TEXT[]"}]'
)


class Waiting(NamedTuple):
    name: str
    shard: int
    file: sealed.File
    kind: ComponentKind


@dataclass
class Update:
    """One instant of the store."""

    tables: dict[str, dict[str, Part]] = field(default_factory=dict)
    # By path in the archive: the parts that it lacks.
    files: dict[str, Path] = field(default_factory=dict)
    samples: list[Waiting] = field(default_factory=list)
    # The names of sealed files that have been rewritten.
    replaced: list[str] = field(default_factory=list)
    shards: int = 0


def prepare(cursor: Cursor, archived: Manifest, hosts: list[HostRecord], folder: Path) -> Update:
    update = Update()
    cursor.execute(f"SET VARIABLE begins = {archived.begins:d}::BIGINT")
    with transaction(cursor):
        cursor.execute(
            f"CREATE OR REPLACE TEMP TABLE host_now AS SELECT unnest(from_json(?, '{_HOST_NOW}'), recursive := true)",
            [msgspec.json.encode(hosts).decode()],
        )
        for name, table in TABLES.items():
            update.tables[name] = parts = _parts(cursor, archived, name, table)
            for month, part in parts.items():
                if part != archived.parts(name).get(month):
                    path = update.files[part.path] = folder / f"{name}{month}"
                    rows = f"FROM ({table.rows}) WHERE {_month(table)} = {quoted(month)} ORDER BY ALL"
                    _write(cursor, rows, path)
        update.samples = waiting(cursor)
        update.replaced = [name for (name,) in cursor.execute("FROM replaced_file").fetchall()]
        update.shards = scalar(cursor, f"SELECT max(gpu_key) // {SHARD_KEYS} + 1 FROM device") or 0
    return update


def waiting(cursor: Cursor) -> list[Waiting]:
    cursor.execute(
        f"""SELECT here.folder(), name, shard, bytes, crc, {sealed.KIND}
        FROM sealed_file ANTI JOIN archived_file USING (name) WHERE raw ORDER BY name"""
    )
    return [
        Waiting(name, shard, sealed.File(sealed.path_of(Path(data), name, rollup=False), size, crc), KINDS[kind])
        for data, name, shard, size, crc, kind in cursor.fetchall()
        # An earlier release does not know a later one's kinds.
        if kind in KINDS
    ]


def describe(cursor: Cursor, one: Waiting, path: str) -> SampleFile | None:
    """None for a file that is damaged or gone."""
    if not one.file.is_sound():
        return None
    cursor.execute(f"SELECT count(*), epoch_us(min(ts)), epoch_us(max(ts)), count_if(imported) FROM ({_public(one)})")
    rows, since, until, imported = cursor.fetchall()[0]
    return SampleFile(path, rows, since or 0, until or 0, one.shard, int(imported or 0))


def samples(cursor: Cursor, one: Waiting, scratch: Path) -> bytes:
    _write(cursor, f"{_public(one)} ORDER BY {'gpu_key' if one.kind == GPU else 'host, id'}, ts", scratch)
    return scratch.read_bytes()


def reach(archived: Manifest) -> bytes:
    """The `collectors` table, which tells a reader that knows no manifest when an open interval ends."""
    time, content = pl.Datetime("us", "UTC"), io.BytesIO()
    columns = {"collector": pl.String(), "as_of": time}
    pl.DataFrame([(archived.collector, archived.as_of)], columns, orient="row").write_parquet(content)
    return content.getvalue()


def _write(cursor: Cursor, rows: str, path: Path) -> None:
    """Through polars, since Spark 3.5 refuses DuckDB's own encodings."""
    own = path.with_suffix(".duckdb")
    cursor.execute(f"COPY ({rows}) TO {quoted(own)} (FORMAT parquet, ROW_GROUP_SIZE {_GROUP_ROWS})")
    pl.scan_parquet(own, glob=False, hive_partitioning=False).sink_parquet(path, row_group_size=_GROUP_ROWS)
    own.unlink()


def _public(one: Waiting) -> str:
    # A metric that is newer than the file is empty in it.
    table, _ = schema.reading_tables(one.kind)
    rows = f"(FROM {sealed.parquet([one.file.path])} UNION ALL BY NAME (FROM {table} LIMIT 0))"
    return schema.public_readings(one.kind, rows)


def _month(table: Table) -> str:
    return f"strftime({table.since}::TIMESTAMP, '%Y-%m')" if table.since else quoted(WHOLE)


def _parts(cursor: Cursor, archived: Manifest, name: str, table: Table) -> dict[str, Part]:
    """Each is named by its content, so that uploading it again changes nothing."""
    period = f"0, {FOREVER}"
    if table.since:
        period = f"min(epoch_us({table.since})), max(coalesce(epoch_us({table.until}), {FOREVER}))"
    cursor.execute(
        f"SELECT {_month(table)} AS month, sum(hash(t)), count(*), {period} FROM ({table.rows}) t GROUP BY month"
    )
    return {
        month: Part(archived.version_path(name, month, stable_id(total, *figures)[:16]), *figures)
        for month, total, *figures in cursor.fetchall()
    }
