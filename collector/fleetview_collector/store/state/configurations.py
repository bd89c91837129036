"""Hosts' configuration histories, kept in memory and read again only for hosts that have sent more."""

import threading
from collections.abc import Iterable

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.configuration import HostConfig
from fleetview_collector.model.registry import Device, Host
from fleetview_core.model.facts import Gpu


class ConfigCache:
    """Any thread may ask. What it is given is never changed afterwards."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read: dict[str, tuple[int, HostConfig]] = {}

    def forget(self, names: Iterable[str]) -> None:
        with self._lock:
            for name in names:
                self._read.pop(name, None)

    def of(self, cursor: Cursor, hosts: list[tuple[Host, list[Gpu]]]) -> list[HostConfig]:
        """Takes each host with the GPUs that it now has. An unchanged host gives the very same object."""
        with self._lock:
            stale: dict[str, tuple[int, HostConfig]] = {}
            devices: dict[int, Device] = {}
            for host, gpus in hosts:
                revision, known = self._read.get(host.name, (-1, None))
                now = (host.pool, not host.live, gpus)
                if known is None or revision < host.config_revision or (known.pool, known.imported, known.gpus) != now:
                    stale[host.name] = host.config_revision, HostConfig(host.name, *now)
                    devices |= {device.key: device for device in host.devices.values()}
            if stale:
                cursor.execute(
                    """SELECT gpu_key, ts, body FROM snapshot
                    WHERE topic = 'config' AND gpu_key IN (SELECT unnest(?::INTEGER[])) ORDER BY ts, body""",
                    [list(devices)],
                )
                for key, at, body in cursor.fetchall():
                    stale[devices[key].host_name][1].note(devices[key].gpu.id, at, msgspec.json.decode(body))
                self._read.update(stale)
            return [self._read[host.name][1] for host, _ in hosts]
