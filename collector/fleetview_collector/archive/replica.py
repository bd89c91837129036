"""Some of one collector's archived tables, as a store in memory that the collector's own queries can read."""

import asyncio
import contextlib
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.periods import Period
from fleetview_collector.archive.bucket import Bucket
from fleetview_collector.archive.layout import Damaged, Manifest, Part
from fleetview_collector.evaluation.detectors.detector import Lookups
from fleetview_collector.store.db import schema
from fleetview_collector.store.db.database import quoted
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_collector.store.state.configurations import Configurations
from fleetview_collector.store.state.registry import Host, Registry
from fleetview_core.catalog.causes import AVAILABILITY_DROP, HOST_SILENT
from fleetview_core.catalog.xids import XidTable
from fleetview_core.util.errors import first_line
from fleetview_core.util.times import FOREVER, MINUTE, Micros

_LONGEST_MOVE = 10 * MINUTE

# From the archive's columns back to the store's, in the order in which they are loaded.
_LOADS = {
    "gpus": """
        INSERT INTO device BY NAME SELECT gpu_key, host, gpu, model, pci, serial, "index" AS gpu_index, 0 AS described
        FROM part;
        INSERT INTO retired SELECT host, gpu FROM part WHERE retired""",
    "hosts": """
        INSERT INTO host BY NAME SELECT host, pool, machine_id, NOT imported AS live, simulated FROM part;
        INSERT INTO device BY NAME SELECT host, '' AS gpu, 0 AS described,
            row_number() OVER (ORDER BY host) + (SELECT coalesce(max(gpu_key), -1) FROM device) AS gpu_key FROM part;
        INSERT INTO seen SELECT host, epoch_us(first_seen), epoch_us(last_seen), epoch_us(departed) FROM part""",
    "events": """
        INSERT INTO driver_event BY NAME SELECT host, id, kind, gpu, pci, message, source, code, count,
            epoch_us(ts) AS ts, epoch_us(last_ts) AS last_ts FROM part;
        INSERT INTO event_owner SELECT host, id, job, "user" FROM part WHERE coalesce(job, "user") IS NOT NULL""",
    "restarts": "INSERT INTO driver_event BY NAME SELECT host, kind, epoch_us(ts) AS ts FROM part",
    "config": """
        INSERT INTO snapshot BY NAME
        SELECT gpu_key, 'config' AS topic, epoch_us(since) AS ts, json_group_object(key, value) AS body
        FROM part JOIN device ON device.host = part.host AND device.gpu = coalesce(part.gpu, '') GROUP BY ALL""",
    # Nothing is known of the time after the update.
    "availability": f"""
        INSERT INTO availability BY NAME SELECT host, gpu, state, cause, driver, first AS since, last AS until,
            CASE WHEN first > epoch_us(since) THEN NULL WHEN epoch_us(repaired) <= {{as_of}} THEN epoch_us(repaired)
                WHEN failure THEN {FOREVER} END AS repaired
        FROM (
            SELECT *, greatest(epoch_us(since), opens) AS first, least(epoch_us(until), {{as_of}}, ends) AS last
            FROM part LEFT JOIN voice USING (host)
        ) WHERE first < last""",
    # Hosts that have gone to another collector are not down.
    "incidents": f"""
        INSERT INTO incident BY NAME SELECT id, coalesce(host, '') AS host, cause, severity, state, detail AS episode,
            epoch_us(opened) AS opened, epoch_us(closed) AS closed, hosts, imported,
            (detail->'children')::VARCHAR[] AS children
        FROM part WHERE cause NOT IN ('{HOST_SILENT.id}', '{AVAILABILITY_DROP.id}') OR id IN (
            SELECT id FROM (SELECT id, epoch_us(opened) + {_LONGEST_MOVE} AS later, unnest(hosts) AS host FROM part)
            LEFT JOIN voice USING (host) WHERE opens IS NULL OR least(later, {{as_of}} - 1) BETWEEN opens AND ends - 1
        )""",
    "actions": """
        INSERT INTO action BY NAME SELECT id, kind, author, comment, hosts, incident, gpu, cause, maintenance, ended_by,
            detail, epoch_us(ts) AS ts, epoch_us(until) AS until FROM part""",
}
_OWN_TABLES = """
    CREATE TABLE retired (host VARCHAR, gpu VARCHAR);
    CREATE TABLE seen (host VARCHAR, first_seen BIGINT, last_seen BIGINT, departed BIGINT)"""
_VOICE = """CREATE TABLE voice AS
    SELECT unnest(from_json(?, '[{"host": "TEXT", "opens": "BIGINT", "ends": "BIGINT"}]'), recursive := true)"""
# An agent tells a new collector again of what it still has in its log.
_WITHOUT_REPEATS = "DELETE FROM driver_event WHERE (host, id) IN (SELECT (host, id) FROM part)"


@dataclass(frozen=True)
class Source:
    """One collector's share of an archive. It is all that a worker needs to be told."""

    url: str
    manifest: Manifest
    # For each host that another collector of the site knows too: when this one speaks for it.
    voices: dict[str, list[Period]] = field(default_factory=dict)
    # Those of them with a later update, and whether they have taken most of its hosts over.
    later: list[Manifest] = field(default_factory=list)
    is_replaced: bool = False


@dataclass(frozen=True)
class Copied(Lookups):
    # By host.
    firsts: dict[str, Micros]
    departures: dict[str, Micros | None]

    def first_seen(self, host: Host) -> Micros:
        return self.firsts[host.name]


@contextlib.contextmanager
def opened(source: Source, whole: Iterable[str] = (), **chosen: Iterable[Part]) -> Iterator[Cursor]:
    """With its hosts and GPUs, the `whole` tables, and the chosen parts of others."""
    parts = {table: source.manifest.parts(table).values() for table in ("gpus", "hosts", *whole)} | chosen
    with tempfile.TemporaryDirectory(prefix="fleetview-") as folder:
        config: dict[str, str | bool | int | float | list[str]] = {
            **dict.fromkeys(("autoinstall_known_extensions", "autoload_known_extensions"), False),
            **{"python_enable_replacements": False, "threads": 1, "temp_directory": f"{folder}/spilled"},
        }
        with duckdb.connect(config=config) as cursor:
            for table in schema.TABLES:
                schema.create_table(cursor, table)
            cursor.execute(_OWN_TABLES)
            voices = [(host, *period) for host, own in source.voices.items() for period in own or [(0, 0)]]
            rows = [dict(zip(("host", "opens", "ends"), voice, strict=True)) for voice in voices]
            cursor.execute(_VOICE, [msgspec.json.encode(rows).decode()])
            asyncio.run(_load(cursor, source, parts, Path(folder, "part")))
            yield cursor


def lookups(cursor: Cursor, manifest: Manifest) -> Copied:
    registry, retired = Registry(cursor), set(cursor.execute("FROM retired").fetchall())
    firsts, departures = {}, {}
    for name, first, last, departed in cursor.execute("FROM seen").fetchall():
        registry.hosts[name].newest, firsts[name], departures[name] = last or 0, first or FOREVER, departed
    configurations = Configurations(
        registry, lambda host: [one.gpu for one in host.gpus if (host.name, one.gpu.id) not in retired]
    )
    xids = XidTable(manifest.xid, manifest.sxid)
    return Copied(xids, registry, AuditLog(cursor), configurations, firsts, departures)


async def _load(cursor: Cursor, source: Source, parts: Mapping[str, Iterable[Part]], file: Path) -> None:
    bucket = Bucket(source.url)
    steps = [(part, load) for table, load in _LOADS.items() for part in parts.get(table, ())]
    for own, other in itertools.product(parts.get("events", ()), source.later):
        steps += [(part, _WITHOUT_REPEATS) for part in other.parts("events", own.since, own.until).values()]
    for part, load in dict.fromkeys(steps):
        file.write_bytes(await bucket.get_listed(part.path))
        try:
            cursor.execute(f"CREATE OR REPLACE TEMP TABLE part AS FROM read_parquet({quoted(file)})")
            cursor.execute(load.format(as_of=source.manifest.as_of))
        except (duckdb.Error, UnicodeDecodeError) as error:
            raise Damaged(part.path, first_line(error).replace(str(file), "it")) from None
