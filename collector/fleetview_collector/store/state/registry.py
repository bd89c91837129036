"""Every known host and GPU, with its latest reading, in memory. Only the writer's thread changes it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec
import numpy as np
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.clocks import CLOCK_AHEAD
from fleetview_collector.model.batch import Floats, IngestBatch, Integers
from fleetview_collector.store.db.database import fetch_floats, replace_rows
from fleetview_collector.store.db.schema import UNSEALED
from fleetview_core.catalog.metrics import HOST, METRICS
from fleetview_core.model.facts import DEFAULT_INTERVAL, Gpu, Snapshot, is_real_uuid, longest_gap
from fleetview_core.util import times
from fleetview_core.util.times import FOREVER, HOUR, Micros

# How long `status` tells of a wrong time that a host has sent.
CLOCK_NOTED_FOR = HOUR
# Of a card that has been in more hosts than this, the earlier ones are not looked at.
MOST_PLACES = 8


@dataclass(eq=False)
class Device:
    key: int
    host: "Host"
    gpu: Gpu

    @property
    def host_name(self) -> str:
        return self.host.name


@dataclass(eq=False)
class Host:
    name: str
    pool: str | None = None
    machine_id: str | None = None
    # False while it is known from files alone.
    live: bool = False
    simulated: bool = False
    # When the settings first named it, if that was before any reading.
    declared: Micros | None = None
    # It has reported with a token of its own, which gives it no say about other hosts.
    own_token: bool = False
    # The time on the first live reading that came from it; 0 if that is not known.
    first_sent: Micros = 0
    # By GPU id. These are replaced, never changed, so that other threads can read them.
    devices: dict[str, Device] = field(default_factory=dict)
    gpus: list[Device] = field(default_factory=list)
    # The keys and descriptions of `gpus`, at hand because every view of the fleet goes over them.
    slots: tuple[list[int], list[Gpu]] = field(default_factory=lambda: ([], []))
    interval: Micros = DEFAULT_INTERVAL
    # Its newest live reading, and when that arrived.
    newest: Micros = 0
    arrived: Micros = 0
    # How far behind its clock is, when that is enough to pass for silence.
    lag: Micros = 0
    # What else was lately wrong with its clock, and until when that is told.
    clock_note: tuple[str, Micros] = ("", 0)
    sources: dict[str, str] = field(default_factory=dict)
    sources_at: Micros = 0
    # Rises once a configuration snapshot is committed.
    config_revision: int = 0
    # When its machine id last changed, and the time before.
    machine_changed: tuple[Micros, Micros] = (0, 0)

    def hold(self, devices: Iterable[Device]) -> None:
        self.devices = {device.gpu.id: device for device in devices}
        self.gpus = gpus = [device for gpu, device in self.devices.items() if gpu != HOST]
        self.slots = [device.key for device in gpus], [device.gpu for device in gpus]

    @property
    def was_prompt(self) -> bool:
        """Whether its newest reading was current when it arrived, rather than replayed history."""
        return self.arrived - self.lag - self.newest <= longest_gap(max(self.interval, DEFAULT_INTERVAL))

    @property
    def ahead(self) -> Micros:
        """How far ahead its clock is, if that is notable."""
        return self.newest - self.arrived if self.newest - self.arrived > CLOCK_AHEAD else 0

    def note_clock(self, problem: str, now: Micros) -> None:
        self.clock_note = problem, now + CLOCK_NOTED_FOR

    def is_stale(self, now: Micros) -> bool:
        # A clock that runs ahead must not keep a dead host fresh.
        return now - min(self.newest + self.lag, self.arrived) > longest_gap(self.interval)

    def note_reading(self, at: Micros, interval: Micros, now: Micros) -> None:
        put_back = self.newest > now + CLOCK_AHEAD and abs(now - at) <= longest_gap(interval)
        if at <= self.newest and not put_back:
            return
        # Old readings that keep pace with the collector's clock come from a slow clock, not from a backlog.
        waited = now - self.arrived
        in_step = waited >= interval // 2 and abs(at - self.newest - waited) < interval // 2
        if now - at < 2 * interval:
            self.lag = 0
        elif in_step:
            self.lag = now - at
        self.interval, self.arrived, self.newest = interval, now, at


class Registry:
    def __init__(self, cursor: Cursor) -> None:
        self.hosts: dict[str, Host] = {}
        self.devices: dict[int, Device] = {}
        # By device key: the time and the values of its newest reading.
        self.newest: Integers = np.zeros(0, np.int64)
        self.latest: Floats = np.zeros((0, len(METRICS)))
        # No stored reading is later than this, even one from a wrong clock.
        self.highest: Integers = np.zeros(0, np.int64)
        self._unsaved: set[Host] = set()
        self._next_key = 0
        # By UUID: the card's device on each host that has had it. The tuples are replaced, never changed.
        self.places: dict[str, tuple[Device, ...]] = {}
        # The hosts whose cards have changed slots since the last save, and until when the old addresses held.
        self.readdressed: dict[Host, Micros] = {}
        self._pools: dict[str, str] = {}
        self._load(cursor)

    def counts_recordings(self, named: object) -> bool:
        """Beside live hosts, only where hosts are named. One ticket must not change a fleet's figures."""
        return bool(named) or not any(host.live for host in list(self.hosts.values()))

    def admit(self, batch: IngestBatch) -> tuple[Host, dict[str, Device]]:
        """The delivery's host, and the device for each GPU id that it uses."""
        facts = batch.facts
        host = self.hosts.get(facts.host)
        if host is None:
            host = self.hosts[facts.host] = Host(facts.host)
            self._unsaved.add(host)
        described = (self._pools.get(host.name) or facts.pool or host.pool, facts.machine_id or host.machine_id)
        status = (host.live or not batch.imported, host.simulated or facts.simulated)
        if (*described, *status) != (host.pool, host.machine_id, host.live, host.simulated):
            if host.machine_id not in (None, described[1]):
                host.machine_changed = times.now(), host.machine_changed[0]
            host.pool, host.machine_id, host.live, host.simulated = *described, *status
            self._unsaved.add(host)
        if batch.own_token and not host.own_token:
            host.own_token = True
            self._unsaved.add(host)
        if batch.rows and not (batch.imported or host.first_sent or host.newest):
            host.first_sent = int(batch.rows.times.min())
            self._unsaved.add(host)
        devices = {gpu.id: self._described(host, gpu, batch.imported) for gpu in facts.gpus}
        for gpu in (*(batch.rows.gpus if batch.rows else ()), *(snapshot.gpu for snapshot in facts.snapshots)):
            if gpu not in devices:
                devices[gpu] = host.devices.get(gpu) or self._add(host, Gpu(gpu))
        return host, devices

    def declare(self, pools: dict[str, str], awaited: set[str], now: Micros) -> list[str]:
        """Takes the settings' pool by host, and the hosts that must report. Returns those dropped as never seen."""
        self._pools = pools
        for name in awaited:
            host = self.hosts.setdefault(name, Host(name))
            if not host.live:
                host.live, host.declared = True, now
                self._unsaved.add(host)
        for host in self.hosts.values():
            if host.name in pools and host.pool != pools[host.name]:
                host.pool = pools[host.name]
                self._unsaved.add(host)
        dropped = [
            host for host in self.hosts.values() if host.declared and not host.newest and host.name not in awaited
        ]
        for host in dropped:
            host.live, host.declared = False, None
            self._unsaved.add(host)
        return [host.name for host in dropped]

    def save(self, cursor: Cursor) -> set[Host]:
        """Writes what has changed, and returns those hosts. Call `saved` once that is committed."""
        hosts = [
            {
                "host": host.name,
                "pool": host.pool,
                "machine_id": host.machine_id,
                "live": host.live,
                "simulated": host.simulated,
                "declared": host.declared,
                "own_token": host.own_token,
                "first_sent": host.first_sent,
            }
            for host in self._unsaved
        ]
        devices = [
            {"gpu_key": device.key, "host": host.name, "gpu": gpu.id, "model": gpu.model, "pci": gpu.pci}
            | {"serial": gpu.serial, "gpu_index": gpu.index, "described": gpu.at}
            for host in self._unsaved
            for device in host.devices.values()
            for gpu in [device.gpu]
        ]
        replace_rows(cursor, "host", "host", hosts)
        replace_rows(cursor, "device", "gpu_key", devices)
        return set(self._unsaved)

    def saved(self) -> None:
        self._unsaved.clear()

    def note_readings(self, keys: Integers, moments: Integers, values: Floats, now: Micros) -> None:
        """`moments` must rise within each key."""
        rows = len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1]
        keys, moments, before = keys[rows], moments[rows], self.newest[keys[rows]]
        self.highest[keys] = np.maximum(self.highest[keys], moments)
        newer = (moments >= before) | ((before > now + CLOCK_AHEAD) & (np.abs(now - moments) < CLOCK_AHEAD))
        self.latest[keys[newer]], self.newest[keys[newer]] = values[rows[newer]], moments[newer]

    def note_sources(self, host: Host, snapshot: Snapshot) -> None:
        if snapshot.at >= host.sources_at:
            host.sources, host.sources_at = snapshot.body, snapshot.at

    def _described(self, host: Host, gpu: Gpu, imported: bool) -> Device:
        device = host.devices.get(gpu.id) or self._same_card(host, gpu, imported)
        if device is None:
            return self._add(host, gpu)
        known = device.gpu
        newer, older = (gpu, known) if gpu.at >= known.at else (known, gpu)
        merged = Gpu(
            gpu.id if is_real_uuid(gpu.id) else known.id,
            newer.model or older.model,
            newer.pci or older.pci,
            older.index if newer.index is None else newer.index,
            newer.serial or older.serial,
            newer.at,
        )
        if known.pci not in (None, merged.pci) and not imported:
            self.readdressed[host] = min(gpu.at, self.newest.item(device.key) + longest_gap(host.interval))
        if merged != known:
            device.gpu = merged
            self._place(device)
            host.hold(host.devices.values())
            self._unsaved.add(host)
        return device

    def _same_card(self, host: Host, gpu: Gpu, imported: bool) -> Device | None:
        """One file knows a GPU by its UUID, and another only by its address or index."""
        if not imported:
            # Seen on the PCI bus before there was a driver to name it.
            return host.devices.get(gpu.pci) if gpu.pci else None
        candidates = [device for device in host.gpus if not (is_real_uuid(gpu.id) and is_real_uuid(device.gpu.id))]
        for device in sorted(candidates, key=lambda device: -device.gpu.at):
            if gpu.pci and device.gpu.pci:
                if gpu.pci == device.gpu.pci:
                    return device
            elif gpu.index is not None and gpu.index == device.gpu.index:
                return device
        return None

    def _add(self, host: Host, gpu: Gpu, key: int | None = None) -> Device:
        device = Device(self._next_key if key is None else key, host, gpu)
        self._next_key = max(self._next_key, device.key + 1)
        if device.key >= len(self.newest):
            more = device.key + 64
            self.latest = np.vstack([self.latest, np.full((more, len(METRICS)), np.nan)])
            self.newest = np.concatenate([self.newest, np.zeros(more, np.int64)])
            self.highest = np.concatenate([self.highest, np.zeros(more, np.int64)])
        self.devices[device.key] = device
        self._place(device)
        host.hold([*host.devices.values(), device])
        self._unsaved.add(host)
        return device

    def _place(self, device: Device) -> None:
        known = self.places.get(device.gpu.id, ())
        if device not in known and is_real_uuid(device.gpu.id):
            self.places[device.gpu.id] = (*known, device)[-MOST_PLACES:]

    def _load(self, cursor: Cursor) -> None:
        for name, *rest in cursor.execute(
            """SELECT host, pool, machine_id, live, simulated, declared, coalesce(own_token, false),
                coalesce(first_sent, 0) FROM host"""
        ).fetchall():
            self.hosts[name] = Host(name, *rest)
        devices = "SELECT gpu_key, host, gpu, model, pci, gpu_index, serial, described FROM device ORDER BY gpu_key"
        for key, name, *gpu in cursor.execute(devices).fetchall():
            self._add(self.hosts[name], Gpu(*gpu), key)
        self._unsaved.clear()
        known = f"({UNSEALED} UNION ALL BY NAME FROM last_reading)"
        cursor.execute(f"""
            SELECT gpu_key, ts, arrived, step, imported, {", ".join(metric.key for metric in METRICS)} FROM {known}
            SEMI JOIN (SELECT gpu_key, max(ts) AS ts FROM {known} GROUP BY ALL) newest USING (gpu_key, ts)
            ORDER BY arrived
        """)
        table = fetch_floats(cursor)
        head = table[:, :5].astype(np.int64)
        self.note_readings(head[:, 0], head[:, 1], table[:, 5:], FOREVER)
        for key, at, arrived, step, imported in head.tolist():
            host = self.devices[key].host
            if not imported and at > host.newest:
                host.newest, host.arrived, host.interval = at, arrived, step
        sources = "SELECT gpu_key, max(ts), arg_max(body, ts) FROM snapshot WHERE topic = 'sources' GROUP BY ALL"
        for key, at, body in cursor.execute(sources).fetchall():
            self.devices[key].host.sources, self.devices[key].host.sources_at = msgspec.json.decode(body), at
