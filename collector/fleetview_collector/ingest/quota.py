"""Bounds the hosts and GPUs that the collector keeps in memory, however many requests they come in."""

import numpy as np

from fleetview_collector.model.batch import IngestBatch, Rejections
from fleetview_collector.model.registry import Host, Registry
from fleetview_core.model.facts import MAX_GPUS_PER_HOST, NO_GPU
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError

MAX_HOSTS = 100_000
HOST_IS_PRESENT_FOR = times.DAY
# Departed ones stay in memory too, at about 1 KiB each.
MAX_DEVICES_EVER = 4_000_000


def within(batches: list[IngestBatch], registry: Registry, rejections: Rejections) -> list[IngestBatch]:
    """Those that fit. Requests that wait for one commit do not see each other, and may pass a limit together."""
    kept, hosts = [], registry.hosts
    new_hosts: set[str] = set()
    new_gpus: dict[str, set[str]] = {}
    for batch in batches:
        facts, host = batch.facts, hosts.get(batch.facts.host)
        named = batch.rows.gpus if batch.rows else ()
        if facts.gpus or facts.snapshots:
            named = (*named, *(gpu.id for gpu in facts.gpus), *(snapshot.gpu for snapshot in facts.snapshots))
        if host and all(map(host.devices.__contains__, named)):
            kept.append(batch)
            continue
        fresh = set(named).difference(host.devices if host else {}, (NO_GPU,))
        added = fresh | new_gpus.get(facts.host, set()) if fresh else fresh
        if not host and facts.host not in new_hosts and not _has_room_for_hosts(registry, len(new_hosts) + 1):
            reason = f"the collector has its limit of {MAX_HOSTS:,} hosts"
        elif added and not _has_room_for_gpus(registry, host, len(added)):
            reason = f"more than {MAX_GPUS_PER_HOST:,} GPUs on one host"
        elif added and len(registry.devices) + len(added) > MAX_DEVICES_EVER:
            reason = f"the store has its limit of {MAX_DEVICES_EVER:,} GPUs, past and present"
        else:
            kept.append(batch)
            if not host:
                new_hosts.add(facts.host)
            if added:
                new_gpus[facts.host] = added
            continue
        rejections.add(reason, _parts(batch), facts.host)
    return kept


def check(batches: list[IngestBatch], registry: Registry) -> None:
    """For senders that have no partial success."""
    rejections = Rejections()
    within(batches, registry, rejections)
    if rejections.counts:
        raise FleetviewError(f"Not stored: {next(iter(rejections.counts))}.")


def _has_room_for_hosts(registry: Registry, more: int) -> bool:
    if len(registry.hosts) + more <= MAX_HOSTS:
        return True
    since = times.now() - HOST_IS_PRESENT_FOR
    return sum(not 0 < host.arrived < since for host in list(registry.hosts.values())) + more <= MAX_HOSTS


def _has_room_for_gpus(registry: Registry, host: Host | None, more: int) -> bool:
    """An autoscaled name gets other cards at each launch. Only those that came with its latest readings count."""
    if host is None or len(host.gpus) + more <= MAX_GPUS_PER_HOST:
        return more <= MAX_GPUS_PER_HOST
    since, newest = host.newest - host.interval // 2, registry.newest
    present = sum((newest.item(one.key) or one.gpu.at or since) >= since for one in host.gpus)
    return present + more <= MAX_GPUS_PER_HOST


def _parts(batch: IngestBatch) -> int:
    """Its data points, or else its log records."""
    points = sum(len(one.values) for one in batch.facts.component_readings)
    points += int(np.isfinite(batch.rows.values).sum()) if batch.rows else 0
    return points or len(batch.facts.gpus) + len(batch.facts.events) + len(batch.facts.snapshots) or 1
