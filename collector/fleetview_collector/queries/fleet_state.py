"""How some hosts and their GPUs stand at one instant, now or in the past. Every view of the fleet is made from this."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.availability import usability
from fleetview_analysis.availability.usability import GPU_STATES, Flags
from fleetview_analysis.model.incidents import FLEET
from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.model.batch import COLUMN, Floats, Integers
from fleetview_collector.queries.problems import worst_first
from fleetview_collector.store.samples import past_readings
from fleetview_collector.store.state import availability, incidents, records
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_collector.store.state.registry import Host
from fleetview_core import schemas
from fleetview_core.catalog.causes import Remedy
from fleetview_core.catalog.metrics import HOST
from fleetview_core.catalog.nvml_codes import DriverState
from fleetview_core.model.facts import Gpu, longest_gap
from fleetview_core.util import pci
from fleetview_core.util.times import FOREVER, Micros, format_duration

# In place of a device key, for a GPU that was never read.
UNREAD = -1

_DRIVER_STATES = {float(state): state for state in DriverState}
_READABLE = (None, DriverState.OK, DriverState.WAITING)


@dataclass(slots=True)
class HostStatus:
    host: Host
    # Its GPUs' place in the standing's arrays.
    slots: slice
    last_seen: Micros
    stale: bool
    driver_state: DriverState | None
    maintenance: bool
    # Open, worst first, without parents.
    incidents: list[StoredIncident]
    state: schemas.HostState = "unknown"
    counts: schemas.GpuCounts = field(init=False)

    @property
    def remedy(self) -> Remedy:
        """A host in maintenance is out of service already, and a recording has no present."""
        remedies = (one.incident.remedy for one in self.incidents if self.host.live and not self.maintenance)
        return max(remedies, key=lambda remedy: remedy.rank, default=Remedy.NONE)

    @property
    def codes(self) -> list[int]:
        return list(dict.fromkeys(code for one in self.incidents for code in one.incident.codes))


class FleetState:
    """Its arrays have a slot for each GPU that a host should have."""

    def __init__(
        self, bench: Workbench, at: Micros, open_incidents: list[StoredIncident], past: "_Past | None"
    ) -> None:
        self.at, self.is_past, self.incidents = at, past is not None, open_incidents
        self._bench, self._past = bench, past
        self._newest, self._latest = (
            (past.newest, past.latest) if past else (bench.registry.newest, bench.registry.latest)
        )
        self.hosts: list[HostStatus] = []
        self.gpus: list[Gpu] = []
        self.keys: Integers = np.zeros(0, np.int64)
        self.states: Integers = np.zeros(0, np.int64)
        self.fresh: Flags = np.zeros(0, bool)

    @classmethod
    def of(
        cls,
        cursor: Cursor,
        bench: Workbench,
        hosts: list[Host],
        at: Micros | None,
        now: Micros,
        departed_too: bool = False,
    ) -> "FleetState":
        """The present, with `at` None, comes from memory alone."""
        if at is None:
            state = cls(bench, now, bench.ledger.all_open(), None)
            state._fill([host for host in hosts if departed_too or not bench.analyst.verdict(host).has_left])
            return state
        past = _Past(cursor, bench, hosts, at)
        state = cls(bench, at, incidents.open_at(cursor, at), past)
        state._fill([host for host in hosts if departed_too or host.name in past.states or past.last_seen(host)])
        return state

    def values(self, key: str, slots: slice = slice(None), stale_too: bool = False) -> Floats:
        """In stored units, with NaN for no value."""
        keys = self.keys[slots]
        known = keys != UNREAD if stale_too else self.fresh[slots]
        return (
            np.where(known, self._latest[keys, COLUMN[key]], np.nan)
            if len(self._latest)
            else np.full(len(keys), np.nan)
        )

    def sources(self, host: Host) -> dict[str, str]:
        if self._past:
            return self._past.sources.get(host.devices[HOST].key, {}) if HOST in host.devices else {}
        ahead, sources = host.ahead, host.sources
        if note := self._bench.identities.get(host.name):
            sources = sources | {"identity": note}
        if host.lag or ahead:
            return sources | {"clock": f"{format_duration(host.lag or ahead)} {'behind' if host.lag else 'ahead'}"}
        note, until = host.clock_note
        return {"clock": note} | sources if self.at < until else sources

    def blind_spots(self, host: Host) -> list[str]:
        """Sources that fail. One that this host does not have hides nothing."""
        return [name for name, state in self.sources(host).items() if not state.startswith(("ok", "unsupported"))]

    def reading(self, key: int) -> tuple[Micros, list[float]]:
        return (0, []) if key == UNREAD else (self._newest.item(key), self._latest[key].tolist())

    def _fill(self, hosts: list[Host]) -> None:
        by_host, keys, critical = self._incidents_by_host(), list[int](), list[int]()
        planned = {name for one in self._bench.logbook.silences(self.at) if one.maintenance for name in one.hosts}
        oldest_fresh = []
        for host in hosts:
            first, own = len(keys), [one for one in by_host.get(host.name, ()) if one.incident.imported != host.live]
            own_keys, own_gpus = self._expected(host)
            keys += own_keys
            self.gpus += own_gpus
            now = self._host_now(host, slice(first, len(keys)), own, host.name in planned)
            self.hosts.append(now)
            # While the driver cannot be read, the last values are not the present ones.
            blind = now.stale or now.driver_state not in _READABLE
            # A host that cannot be diagnosed may have any fault.
            blind |= not self._past and host.name in self._bench.analyst.failures
            oldest_fresh.append(FOREVER if blind else now.last_seen - longest_gap(host.interval))
            if own:
                out = {hit.gpu for one in own for hit in one.incident.present_impacts if hit.critical}
                critical += [slot for slot in range(first, len(keys)) if self.gpus[slot].id in out]
        self.keys = np.array(keys, np.int64)
        owner = np.repeat(np.arange(len(hosts)), [now.slots.stop - now.slots.start for now in self.hosts])
        read_at = np.append(self._newest, 0)[self.keys]
        self.fresh = (self.keys != UNREAD) & (read_at >= np.array(oldest_fresh, np.int64)[owner])
        self.states = usability.gpu_states(
            maintenance=np.array([now.maintenance for now in self.hosts], bool)[owner],
            # A recording has no present, but what was broken in it is still worth showing.
            host_reports=np.array([not (now.stale and now.host.live) for now in self.hosts], bool)[owner],
            answers=self.fresh & ~(self.values("nvml_error") > 0) & ~(self.values("cuda_unknown") > 0),
            cuda_fails=self.values("cuda_available") == 0,
            critical_incident=np.isin(np.arange(len(keys)), critical) | (self.keys == UNREAD),
        )
        if self._past:
            self._past.correct(self)
        counts = np.bincount(owner * len(GPU_STATES) + self.states, minlength=len(hosts) * len(GPU_STATES))
        for now, row in zip(self.hosts, counts.reshape(-1, len(GPU_STATES)).tolist(), strict=True):
            now.counts = gpu_counts(row)
            now.state = usability.host_state(
                maintenance=now.maintenance,
                observed=not now.stale and bool(sum(row) or now.incidents),
                gpus=now.counts,
                incidents=[(one.incident.severity, one.incident.owner) for one in now.incidents],
            )

    def _incidents_by_host(self) -> dict[str, list[StoredIncident]]:
        """A parent adds nothing to what its children say of a host."""
        found = defaultdict(list)
        for one in sorted(self.incidents, key=worst_first):
            if one.incident.host != FLEET or not one.incident.children:
                for name in one.incident.present_hosts:
                    found[name].append(one)
        return found

    def _expected(self, host: Host) -> tuple[list[int], list[Gpu]]:
        evaluation = self._bench.analyst.verdict(host)
        if self._past and host.live:
            held = self._past.states.get(host.name, {})
            devices = [device for device in host.gpus if device.gpu.id in held]
            unread: Collection[str] = sorted(held.keys() - host.devices.keys())
        elif evaluation.retired or evaluation.unread:
            devices, unread = [one for one in host.gpus if one.gpu.id not in evaluation.retired], evaluation.unread
        else:
            return host.slots
        keys = [device.key for device in devices] + [UNREAD] * len(unread)
        return keys, [device.gpu for device in devices] + [Gpu(gpu, pci=pci.normalise(gpu)) for gpu in unread]

    def _host_now(self, host: Host, slots: slice, own: list[StoredIncident], maintenance: bool) -> HostStatus:
        if self._past:
            last_seen = self._past.last_seen(host)
            stale = self.at - last_seen > longest_gap(host.interval)
        else:
            last_seen = host.newest or max((self._newest.item(device.key) for device in host.gpus), default=0)
            stale = host.is_stale(self.at)
        itself, driver = host.devices.get(HOST), None
        if itself and self._newest.item(itself.key) >= last_seen - longest_gap(host.interval):
            driver = _DRIVER_STATES.get(self._latest.item(itself.key, COLUMN["driver_state"]))
        maintenance = maintenance or (driver == DriverState.PAUSED and not stale)
        return HostStatus(host, slots, last_seen, stale or not host.live, driver, maintenance, own)


class _Past:
    """What the registry held at an earlier time, from the store."""

    def __init__(self, cursor: Cursor, bench: Workbench, hosts: list[Host], at: Micros) -> None:
        everyone = len(hosts) == len(bench.registry.hosts)
        self.states = availability.states_at(cursor, None if everyone else [host.name for host in hosts], at)
        keys = [device.key for host in hosts for device in host.devices.values()]
        self.newest, self.latest = past_readings.as_of(cursor, keys, at, len(bench.registry.newest))
        self.sources = records.sources_at(cursor, at)

    def last_seen(self, host: Host) -> Micros:
        """0 for a host that was not part of the fleet."""
        seen = max((self.newest.item(device.key) for device in host.devices.values()), default=0)
        return seen if host.name in self.states or not (host.live and host.gpus) else 0

    def correct(self, state: FleetState) -> None:
        """The intervals know what a single reading cannot, such as that the next three were missed."""
        for now in (now for now in state.hosts if now.host.live):
            held = self.states.get(now.host.name, {})
            state.states[now.slots] = [GPU_STATES.index(held[gpu.id]) for gpu in state.gpus[now.slots]]


def gpu_counts(by_state: list[int]) -> schemas.GpuCounts:
    available, unavailable, unknown, maintenance = by_state
    return schemas.GpuCounts(
        total=sum(by_state), available=available, unavailable=unavailable, unknown=unknown, maintenance=maintenance
    )
