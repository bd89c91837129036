"""One card's whole history, on every host that has held it."""

import re
from collections.abc import Iterator

import polars as pl
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.availability import totals
from fleetview_collector.model.registry import Device, Registry
from fleetview_collector.model.selection import Selection
from fleetview_collector.queries import listings
from fleetview_collector.queries.fleet_state import FleetState
from fleetview_collector.queries.host_detail import HostPage
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import availability as stored
from fleetview_collector.store.state import incidents
from fleetview_collector.store.state import listings as stored_listings
from fleetview_core import schemas
from fleetview_core.catalog.causes import AVAILABILITY_DROP
from fleetview_core.model.facts import Gpu, is_real_uuid
from fleetview_core.util import pci
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import Micros, to_iso

_COMPARED = ("utilization_percent", "power_watts", "temperature_celsius", "sm_clock_mhz")


class NoSuchCard(FleetviewError):
    pass


def find(registry: Registry, name: str) -> list[Device]:
    """A card's places, from its UUID or the start of it, its serial number, `HOST:INDEX` or `HOST:PCI`."""
    devices, wanted = [device for device in registry.devices.values() if device.gpu.id], name.strip()
    host, _, slot = wanted.partition(":")
    start = "gpu-" + wanted.lower().removeprefix("gpu-")
    named = (
        [device for device in devices if wanted in (device.gpu.id, _serial(device.gpu))]
        or [d for d in devices if d.host_name == host and slot and _is_in_slot(d.gpu, slot)][-1:]
        or [device for device in devices if len(start) >= 8 and device.gpu.id.lower().startswith(start)]
    )
    if not named:
        raise NoSuchCard(f"No GPU is known as {name[:100]!r}. Give its UUID, its serial number, or HOST:INDEX.")
    same = [device for device in devices if _is_same_card(registry, device, named[-1])]
    if others := [device for device in named if device not in same]:
        places = ", ".join(f"{one.host_name}:{one.gpu.pci or one.gpu.index}" for one in [named[-1], *others][:5])
        raise FleetviewError(f"{name[:100]!r} fits several GPUs. Name one of them: {places}.")
    return same


def history(cursor: Cursor, fleet: FleetSnapshot, places: list[Device], now: Micros) -> schemas.GpuHistory:
    seen = stored_listings.run_periods(cursor, [device.key for device in places])
    places = sorted(places, key=lambda device: seen.get(device.key, (0, device.gpu.at))[1])
    current, names = places[-1], [device.host_name for device in places]
    ids = {(device.host_name, device.gpu.id) for device in places}
    page = HostPage(
        cursor, FleetState.of(cursor, fleet, [fleet.registry.host_of(current)], None, now, departed_too=True)
    )
    gpus = page.gpus()
    detail = next((gpu for gpu in gpus if gpu["gpu"] == current.gpu.id), None) or page.removed_gpu(current)
    last_answer = _last_answer(cursor, fleet, current, now) if detail["metrics"].get("nvml_error") else None
    siblings = [gpu for gpu in gpus if gpu is not detail and gpu["model"] == detail["model"]]
    own = [
        incident
        for incident in incidents.on_hosts(cursor, names)
        if incident.incident.cause != AVAILABILITY_DROP.id
        and any((hit.host or incident.incident.host, hit.gpu) in ids for hit in incident.incident.impacts)
    ]
    events = [
        event
        for host, gpu in ids
        for event in listings.event_page(cursor, fleet, Selection([host]), gpu=gpu)["items"][::-1]
    ]
    intervals = stored.frame(cursor, names, 0, now).filter(pl.col("gpu").is_in([gpu for _, gpu in ids]))
    return {
        **detail,
        "time": to_iso(now),
        "host": current.host_name,
        "imported": not fleet.registry.host_of(current).live,
        "placements": [_placement(device, seen.get(device.key)) for device in places],
        "last_answer": last_answer,
        "siblings": list(_compared(detail, siblings)),
        "availability": totals.figures(intervals, 0, now),
        "incidents": listings.incident_views(cursor, fleet, own, now),
        "events": sorted(events, key=lambda event: event["ts"]),
        "changes": sorted(_changes(cursor, fleet, places, seen), key=lambda change: change["ts"]),
    }


def _last_answer(cursor: Cursor, fleet: FleetSnapshot, device: Device, now: Micros) -> schemas.LastAnswer | None:
    at = stored_listings.last_answered(cursor, device.key)
    if at is None:
        return None
    then = FleetState.of(cursor, fleet, [fleet.registry.host_of(device)], at, now, departed_too=True)
    metrics = HostPage(cursor, then).removed_gpu(device)["metrics"] if then.hosts else {}
    return schemas.LastAnswer(time=to_iso(at), metrics=metrics)


def _serial(gpu: Gpu) -> str | None:
    """None where it is masked."""
    serial = gpu.serial or ""
    return serial if re.fullmatch(r"[0-9A-Z]{6,}", serial) and len(set(serial)) > 2 and "XX" not in serial else None


def _is_in_slot(gpu: Gpu, slot: str) -> bool:
    return slot == str(gpu.index) or (gpu.pci is not None and gpu.pci == pci.normalise(slot))


def _is_same_card(registry: Registry, one: Device, other: Device) -> bool:
    """Two GPUs of one board share a serial number, so it decides only where a UUID is missing."""
    if is_real_uuid(one.gpu.id) and is_real_uuid(other.gpu.id):
        return one.gpu.id == other.gpu.id
    serial = _serial(one.gpu)
    shared = any(
        sum(_serial(gpu.gpu) == serial for gpu in registry.host_of(device).gpus) > 1
        for device in (one, other)
        if serial
    )
    return one is other or (serial is not None and serial == _serial(other.gpu) and not shared)


def _placement(device: Device, seen: tuple[Micros, Micros] | None) -> schemas.Placement:
    first, last = map(to_iso, seen) if seen else (None, None)
    gpu = device.gpu
    return schemas.Placement(
        host=device.host_name, gpu=gpu.id, pci=gpu.pci, index=gpu.index, first_seen=first, last_seen=last
    )


def _compared(own: schemas.GpuDetail, siblings: list[schemas.GpuDetail]) -> Iterator[schemas.Comparison]:
    for metric in _COMPARED:
        theirs = [
            one["metrics"][metric] for one in siblings if metric in one["metrics"] and one["stale"] == own["stale"]
        ]
        if theirs and metric in own["metrics"]:
            yield schemas.Comparison(
                metric=metric, value=own["metrics"][metric], siblings_low=min(theirs), siblings_high=max(theirs)
            )


def _changes(
    cursor: Cursor, fleet: FleetSnapshot, places: list[Device], seen: dict[int, tuple[Micros, Micros]]
) -> Iterator[schemas.Change]:
    """Its own settings, and the driver that it ran under."""
    for device, config in zip(places, fleet.configs(cursor, map(fleet.registry.host_of, places)), strict=True):
        for at, gpu, key, before, after in config.changes(*seen.get(device.key, (0, 0))):
            if gpu == device.gpu.id or key == "driver.version":
                summary = f"{key} went from {before} to {after}"
                yield schemas.Change(
                    ts=to_iso(at),
                    hosts=[config.host],
                    kind="config",
                    key=key,
                    before=before,
                    after=after,
                    summary=summary,
                )
