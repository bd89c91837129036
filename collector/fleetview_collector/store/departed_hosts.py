"""Finds the hosts that left long ago, and deletes all that is stored about them."""

from collections.abc import Container

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.model.registry import Host
from fleetview_collector.store.db import schema
from fleetview_collector.store.db.database import among, as_parameter, rows_of
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_core.catalog.components import other_kinds
from fleetview_core.model.facts import IMPORTED
from fleetview_core.util.times import FOREVER, Micros

_NAMED = "host IN (SELECT unnest($hosts::VARCHAR[]))"


def mentioned(cursor: Cursor, since: Micros) -> set[str]:
    """The hosts for which something has been stored since then, or that are silenced."""
    others = (table for kind in other_kinds() for table in schema.reading_tables(kind))
    cursor.execute(
        f"""SELECT unnest(hosts) FROM incident WHERE revision >= {since:d}
        UNION SELECT host FROM driver_event WHERE arrived >= {since:d}
        UNION SELECT host FROM device SEMI JOIN (FROM snapshot WHERE arrived >= {since:d}) USING (gpu_key)
        UNION SELECT host FROM device SEMI JOIN (FROM {schema.UNSEALED} WHERE arrived >= {since:d}) USING (gpu_key)
        {" ".join(f"UNION SELECT host FROM {table} WHERE arrived >= {since:d}" for table in others)}
        UNION SELECT unnest(hosts) FROM action
        WHERE ts >= {since:d} OR (kind = 'silence' AND coalesce(until, {FOREVER}) >= {since:d})"""
    )
    return {name for (name,) in cursor.fetchall()}


def removable(cursor: Cursor, fleet: FleetSnapshot, before: Micros, awaited: Container[str]) -> list[str]:
    """Those that had left by that time, and that nothing which is kept still needs."""
    cursor.execute(
        f"""SELECT unnest(hosts) FROM incident WHERE NOT imported
        UNION SELECT host FROM availability JOIN host USING (host) WHERE live AND until >= {before:d}
        UNION SELECT host FROM device SEMI JOIN (FROM span WHERE imported) USING (gpu_key)
        UNION SELECT host FROM driver_event WHERE source = '{IMPORTED}'
        -- The next device's key follows from the highest. A key that sealed files have must never be given again.
        UNION SELECT arg_max(host, gpu_key) FROM device"""
    )
    needed = {name for (name,) in cursor.fetchall()} | mentioned(cursor, before)
    # The host that a card came from has the events of the faults that it brought with it.
    troubled = {one.host for one in fleet.live_incidents.values()}

    def has_left(host: Host) -> bool:
        has_had = (other.host_name for device in host.gpus for other in fleet.registry.places_of(device.gpu.id))
        is_gone = fleet.evaluation(host).has_left and max(host.newest, host.arrived) < before
        return is_gone and host.name not in awaited and troubled.isdisjoint(has_had)

    return sorted(name for name, host in fleet.registry.hosts.items() if name not in needed and has_left(host))


def delete(cursor: Cursor, names: list[str], now: Micros) -> None:
    """The audit log stays whole."""
    named = {"hosts": names}
    cursor.execute(
        f"""INSERT INTO removed_host BY NAME
        SELECT * REPLACE ((SELECT max(gpu_key) FROM device) AS last_key) FROM {rows_of("removed_host")}""",
        as_parameter([{"host": name, "removed": now} for name in names]),
    )
    keys = [key for (key,) in cursor.execute(f"SELECT gpu_key FROM device WHERE {_NAMED}", named).fetchall()]
    for table, columns in schema.TABLES.items():
        # No unsealed reading is theirs, and sealing may be reading those tables.
        if table == "removed_host" or ("arrived" in columns and "step" in columns and table != "last_reading"):
            continue
        if "host" in columns:
            cursor.execute(f"DELETE FROM {table} WHERE {_NAMED}", named)
        elif "gpu_key" in columns and keys:
            cursor.execute(f"DELETE FROM {table} WHERE {among('gpu_key', keys)}")
