"""Carries a card's logged faults with it, when its host is renamed or it is moved to another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from duckdb import DuckDBPyConnection as Cursor
from msgspec.structs import replace

from fleetview_analysis.model.clocks import CLOCK_AHEAD
from fleetview_collector.model.registry import Device, Host, Registry
from fleetview_collector.store.samples import state_runs
from fleetview_collector.store.state import incidents, records
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_core.catalog.causes import GPU_LOST, Owner
from fleetview_core.catalog.events import RESTARTS
from fleetview_core.model.facts import DriverEvent
from fleetview_core.util.times import FOREVER, Micros, to_iso


class Carried(NamedTuple):
    # Dated at the card's first reading on its new host.
    event: DriverEvent
    logged: Micros


def successors(registry: Registry, hosts: Iterable[Host], now: Micros) -> set[str]:
    """The hosts to which their cards have gone."""
    return {
        other.host_name
        for device in (device for host in hosts for device in host.gpus)
        for other in registry.places_of(device.gpu.id)
        if _follows(registry, other, device, now)
    }


def carried(
    cursor: Cursor, registry: Registry, audit_log: AuditLog, horizons: dict[Host, Micros], now: Micros
) -> dict[str, list[Carried]]:
    """By host: the lines behind the faults that its cards brought with them, from its horizon on."""
    before = {
        device: max(earlier, key=lambda other: registry.newest.item(other.key))
        for host in horizons
        for device in host.gpus
        if len(registry.places.get(device.gpu.id, ())) > 1
        and (
            earlier := [other for other in registry.places_of(device.gpu.id) if _follows(registry, device, other, now)]
        )
    }
    left = {device.key: registry.newest.item(other.key) for device, other in before.items()}
    arrivals, found = state_runs.first_after(cursor, left) if left else {}, defaultdict(list)
    for device, other in before.items():
        if arrivals.get(device.key, -1) < horizons[registry.host_of(device)]:
            continue
        if codes := set(_open_codes(cursor, audit_log, other, left[device.key])):
            names = [one.host_name for one in registry.places_of(device.gpu.id) if registry.host_of(one).live]
            for host, event in records.latest_of_card(cursor, names, device.gpu.id, codes, arrivals[device.key]):
                # Such a sender could otherwise backdate a fault to take another host's card out of service.
                if registry.hosts[host].own_token and event.arrived > arrivals[device.key] + CLOCK_AHEAD:
                    continue
                message = f"{event.message} (logged on {host} at {to_iso(event.last)[:19]}Z)"
                at = arrivals[device.key]
                found[device.host_name].append(
                    Carried(replace(event, at=at, last=at, pci=None, message=message), event.last)
                )
    return found


def with_carried(events: list[DriverEvent], brought: list[Carried]) -> list[DriverEvent]:
    """A boot since the fault has reset the card, as it would have on its old host."""
    restarts = [event.at for event in events if event.kind in RESTARTS]
    kept = [one.event for one in brought if not any(one.logged < at <= one.event.at for at in restarts)]
    return sorted([*events, *kept], key=lambda event: event.at) if kept else events


def _follows(registry: Registry, later: Device, earlier: Device, now: Micros) -> bool:
    """A card that its host may still be reporting has not moved: virtual machines can share a UUID."""
    last, host = registry.newest.item(earlier.key), registry.host_of(earlier)
    has_left = last < host.newest - host.interval // 2 or host.is_stale(now)
    return host.live and registry.host_of(later).live and has_left and 0 < last < registry.newest.item(later.key)


def _open_codes(cursor: Cursor, audit_log: AuditLog, device: Device, left: Micros) -> Iterator[int]:
    """Of its faults that nothing but its leaving has ended. A card that answers is no longer lost."""
    for key, incident in incidents.found_by(cursor, incidents.HOST_DIAGNOSIS, left, [device.host_name]).items():
        resolution = audit_log.resolution(key)
        if incident.owner != Owner.HARDWARE or incident.cause == GPU_LOST.id:
            continue
        was_open = any(hit.gpu == device.gpu.id and (hit.until or FOREVER) >= left for hit in incident.impacts)
        if was_open and not (resolution and resolution.detail.resolution):
            yield from incident.codes
