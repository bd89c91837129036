"""Applies the settings' pools to the store, at start."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.store.db.database import OF_HOSTS, transaction
from fleetview_collector.store.state.registry import Registry
from fleetview_core.config.settings import PoolSettings
from fleetview_core.util import hostlists
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import Micros


def apply(cursor: Cursor, registry: Registry, pools: dict[str, PoolSettings], now: Micros) -> None:
    pool_of: dict[str, str] = {}
    for pool, settings in pools.items():
        for host in hostlists.expand(settings.hosts):
            if pool_of.setdefault(host, pool) != pool:
                raise FleetviewError(f"The settings put {host} in two pools, {pool_of[host]} and {pool}.")
    dropped = registry.declare(pool_of, {host for host, pool in pool_of.items() if not pools[pool].autoscaled}, now)
    unknown = [name for name in dropped if not registry.hosts[name].devices]
    with transaction(cursor):
        registry.save(cursor)
        cursor.execute(f"DELETE FROM availability WHERE {OF_HOSTS}", {"hosts": dropped})
        cursor.execute(f"DELETE FROM incident WHERE {OF_HOSTS} AND NOT imported", {"hosts": dropped})
        cursor.execute(f"DELETE FROM host WHERE {OF_HOSTS}", {"hosts": unknown})
    registry.saved()
    for name in unknown:
        del registry.hosts[name]
