"""Every host's configuration history, kept in memory and read again only for hosts that have sent more."""

import threading
from collections.abc import Callable

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.configuration import HostConfig
from fleetview_collector.store.state.registry import Host, Registry
from fleetview_core.model.facts import Gpu


class Configurations:
    """Any thread may ask. What it is given is never changed afterwards."""

    def __init__(self, registry: Registry, present_gpus: Callable[[Host], list[Gpu]]) -> None:
        self._registry, self._present_gpus = registry, present_gpus
        self._lock = threading.Lock()
        self._read: dict[str, tuple[int, HostConfig]] = {}

    def of(self, cursor: Cursor, hosts: list[Host] | None = None) -> list[HostConfig]:
        """By default, of every host. An unchanged host gives the very same object."""
        hosts = list(self._registry.hosts.values()) if hosts is None else hosts
        with self._lock:
            stale = {}
            for host in hosts:
                revision, known = self._read.get(host.name, (-1, None))
                now = (host.pool, not host.live, self._present_gpus(host))
                if known is None or revision != host.config_revision or (known.pool, known.imported, known.gpus) != now:
                    stale[host] = host.config_revision, HostConfig(host.name, *now)
            if stale:
                cursor.execute(
                    """SELECT gpu_key, ts, body FROM snapshot
                    WHERE topic = 'config' AND gpu_key IN (SELECT unnest(?::INTEGER[])) ORDER BY ts, body""",
                    [[device.key for host in stale for device in host.devices.values()]],
                )
                for key, at, body in cursor.fetchall():
                    device = self._registry.devices[key]
                    stale[device.host][1].note(device.gpu.id, at, msgspec.json.decode(body))
                self._read.update((host.name, entry) for host, entry in stale.items())
            return [self._read[host.name][1] for host in hosts]
