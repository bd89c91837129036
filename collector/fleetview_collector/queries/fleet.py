"""The fleet's headline, and its list of hosts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from fleetview_analysis.availability.usability import AVAILABLE, GPU_STATES
from fleetview_analysis.model.configuration import HostConfig
from fleetview_collector.model.batch import Floats
from fleetview_collector.queries import problems
from fleetview_collector.queries.fleet_state import FleetState, HostStatus, gpu_counts
from fleetview_collector.queries.listings import Selection
from fleetview_collector.queries.problems import worst_first
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_core import schemas
from fleetview_core.catalog.causes import Remedy
from fleetview_core.catalog.metrics import BY_KEY
from fleetview_core.schemas import filters
from fleetview_core.util.text import counted
from fleetview_core.util.times import FOREVER, to_iso

STATE_ORDER: dict[schemas.HostState, int] = {"critical": 0, "unknown": 1, "warning": 2, "maintenance": 3, "ok": 4}


def status(state: FleetState, audit_log: AuditLog, cause: str | None, errors: list[str], role: str) -> schemas.Status:
    live = [now for now in state.hosts if now.host.live]
    is_live = np.repeat([now.host.live for now in state.hosts], [now.counts["total"] for now in state.hosts])
    states = state.states[is_live.astype(bool)]
    counts = gpu_counts(np.bincount(states, minlength=len(GPU_STATES)).tolist())
    hosts, blind = Counter(now.state for now in live), defaultdict(list)
    for now in (now for now in live if not now.maintenance):
        for source in state.blind_spots(now.host):
            blind[source].append(now.host.name)
    newest = max((min(now.last_seen, FOREVER if state.is_past else now.host.arrived) for now in live), default=0)
    remedies = Counter(now.remedy for now in live if now.incidents)
    listed = {now.host.name for now in state.hosts}
    return schemas.Status(
        time=to_iso(state.at),
        headline=f"{counts['available']:,} of {counted(counts['total'], 'GPU')} usable",
        simulated=any(now.host.simulated for now in live),
        last_reading=to_iso(newest) if newest else None,
        gpus=counts,
        cuda_not_checked=int(((state.states == AVAILABLE) & np.isnan(state.values("cuda_available"))).sum()),
        hosts=schemas.HostCounts(
            total=len(live),
            critical=hosts["critical"],
            unknown=hosts["unknown"],
            warning=hosts["warning"],
            maintenance=hosts["maintenance"],
            ok=hosts["ok"],
            imported=len(state.hosts) - len(live),
        ),
        problems=problems.of(state.incidents, audit_log, {now.host.name for now in live}, cause, state.at),
        hosts_to_drain=sum(count for remedy, count in remedies.items() if remedy.drains),
        remedies={remedy.value: remedies[remedy] for remedy in reversed(Remedy) if remedies[remedy] and remedy.rank},
        blind_spots=dict(blind),
        imported_incidents=sum(
            one.incident.imported and not listed.isdisjoint(one.incident.hosts) for one in state.incidents
        ),
        collector_errors=errors,
        past=state.is_past,
        role=role,
    )


class HostList:
    def __init__(self, state: FleetState, audit_log: AuditLog, configs: list[HostConfig]) -> None:
        """`configs` are in the order of the standing's hosts."""
        self._standing, self._configs = state, configs
        self._silenced = {name for one in audit_log.silences(state.at) for name in one.hosts}
        self.figures = {key: over_hosts(state, key) for key in ("utilization", "temperature", "power")}

    def page(
        self, selection: Selection, order: schemas.HostOrder, problems_only: bool
    ) -> schemas.Page[schemas.HostSummary]:
        hosts = self._standing.hosts
        chosen = [
            number
            for number, now in enumerate(hosts)
            if (not problems_only or now.incidents or (now.host.live and now.state not in ("ok", "maintenance")))
            and (not selection.terms or filters.matches(selection.terms, self._fields(number)))
        ]
        key = self._sort_key(order)
        chosen.sort(key=lambda number: (not hosts[number].host.live, key(number), hosts[number].host.name))
        shown = chosen[selection.offset : selection.offset + selection.limit]
        return {"items": [self.summary(number) for number in shown], "total": len(chosen)}

    def summary(self, number: int) -> schemas.HostSummary:
        now = self._standing.hosts[number]
        utilization, temperature, power = (_rounded(values[number]) for values in self.figures.values())
        return schemas.HostSummary(
            host=now.host.name,
            pool=now.host.pool,
            state=now.state,
            imported=not now.host.live,
            simulated=now.host.simulated,
            last_seen=to_iso(now.last_seen) if now.last_seen else None,
            stale=now.stale,
            driver_state=None if now.driver_state is None else now.driver_state.label,
            model=self._model(now),
            driver=self._driver(number),
            silenced=now.host.name in self._silenced,
            gpu_counts=now.counts,
            causes=list(dict.fromkeys(incident.incident.cause for incident in now.incidents)),
            remedy=now.remedy.value,
            codes=now.codes,
            blind_spots=self._standing.blind_spots(now.host),
            utilization_percent=utilization,
            temperature_celsius=temperature,
            power_watts=power,
        )

    def _model(self, now: HostStatus) -> str | None:
        return next((gpu.model for gpu in self._standing.gpus[now.slots] if gpu.model), None)

    def _driver(self, number: int) -> str | None:
        setting = self._configs[number].setting(
            "driver.version", self._standing.at if self._standing.is_past else FOREVER
        )
        return setting.value if setting else None

    def _fields(self, number: int) -> dict[str, Collection[str | None]]:
        now = self._standing.hosts[number]
        found = [stored.incident for stored in now.incidents]
        return {
            "host": [now.host.name],
            "pool": [now.host.pool],
            "driver": [self._driver(number)],
            "model": [self._model(now)],
            "state": [
                now.state if now.host.live else "recording",
                "silenced" if now.host.name in self._silenced else None,
            ],
            "cause": [incident.cause for incident in found],
            "severity": [incident.severity for incident in found],
            "owner": [incident.owner for incident in found],
            "code": list(map(str, now.codes)),
            "remedy": [now.remedy if found else None],
        }

    def _sort_key(self, order: schemas.HostOrder) -> Callable[[int], Any]:
        hosts = self._standing.hosts
        if order in self.figures:
            highest_first: list[float] = np.nan_to_num(-self.figures[order], nan=np.inf).tolist()
            return highest_first.__getitem__
        keys: dict[str, Callable[[HostStatus], Any]] = {
            "worst": _badness,
            "name": lambda now: 0,
            "pool": lambda now: now.host.pool or "",
            "seen": lambda now: now.last_seen,
        }
        return lambda number: keys[order](hosts[number])


def over_hosts(state: FleetState, key: str) -> Floats:
    """By host, in the column's unit: its GPUs' mean utilisation, highest temperature or total power."""
    values, hosts = state.values(key) / BY_KEY[key].unit.per_column, len(state.hosts)
    owner = np.repeat(np.arange(hosts), [now.counts["total"] for now in state.hosts])[~np.isnan(values)]
    values, combined = values[~np.isnan(values)], np.full(hosts, np.nan)
    if key == "temperature":
        np.fmax.at(combined, owner, values)
        return combined
    read = np.bincount(owner, minlength=hosts)
    np.divide(np.bincount(owner, values, hosts), read if key == "utilization" else 1, out=combined, where=read > 0)
    return combined


def _badness(now: HostStatus) -> tuple[object, ...]:
    lost, live = now.counts["total"] - now.counts["available"], now.host.live
    worst = worst_first(now.incidents[0]) if now.incidents else (1, False, False, 0)
    return STATE_ORDER[now.state] * live, worst[:2], -lost * live, worst


def _rounded(value: float) -> float | None:
    return None if np.isnan(value) else round(float(value), 1)
