"""Metric requests to batches."""

from collections import defaultdict
from typing import NamedTuple

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import ResourceMetrics

from fleetview_collector.ingest.otlp import plans, protobuf, relayed_dcgm
from fleetview_collector.ingest.otlp.layouts import Layout, LayoutCache
from fleetview_collector.model.batch import IngestBatch, Integers, Rejections
from fleetview_core.util.times import Micros

# So many resources' numbers stay in the processor's cache.
RESOURCES_AT_ONCE = 32


class Decoded(NamedTuple):
    """One request. A resource that has no batch, or not yet, has None."""

    parts: list[IngestBatch | None]
    rejections: Rejections

    @property
    def batches(self) -> list[IngestBatch]:
        return [part for part in self.parts if part]


class Decoding:
    """Many requests. Each array operation has a fixed cost, which the resources of one layout pay together."""

    def __init__(self, cache: LayoutCache, now: Micros) -> None:
        self._cache, self._now = cache, now
        self._unfilled = defaultdict[Layout, list[tuple[plans.Names, Integers, Decoded, int]]](list)

    def add(self, body: bytes) -> Decoded:
        """The result is whole after `finish`. Layouts are by resource, so a backlog is as cheap as its parts."""
        decoded, places = Decoded([], Rejections()), protobuf.resources(body)
        if places is None:
            for message in _resources(ExportMetricsServiceRequest.FromString(body)):
                _decode(message, self._cache, self._now, decoded)
        for start, end in places or ():
            if not (known := self._cache.lookup(body, start, end)):
                serialised = body[start:end]
                if planned := _decode(ResourceMetrics.FromString(serialised), self._cache, self._now, decoded):
                    self._cache.learn(serialised, *planned)
                continue
            layout, names, numbers = known
            self._unfilled[layout].append((names, numbers, decoded, len(decoded.parts)))
            decoded.parts.append(None)
            if len(self._unfilled[layout]) >= RESOURCES_AT_ONCE:
                self._fill(layout)
        return decoded

    def finish(self) -> None:
        for layout in list(self._unfilled):
            self._fill(layout)

    def _fill(self, layout: Layout) -> None:
        unfilled = self._unfilled.pop(layout)
        senders = [(names, decoded.rejections) for names, _, decoded, _ in unfilled]
        numbers = layout.times_and_values([numbers for _, numbers, _, _ in unfilled])
        for (_, _, decoded, place), batch in zip(
            unfilled, plans.fill_all(layout.plan, senders, *numbers, self._now), strict=True
        ):
            decoded.parts[place] = batch


def decode(body: bytes, cache: LayoutCache, now: Micros) -> tuple[list[IngestBatch], Rejections]:
    decoding = Decoding(cache, now)
    decoded = decoding.add(body)
    decoding.finish()
    return decoded.batches, decoded.rejections


def decode_message(
    request: ExportMetricsServiceRequest, now: Micros, cache: LayoutCache | None = None
) -> tuple[list[IngestBatch], Rejections]:
    """The general decoder. Without the cache, a change in dcgm-exporter's Xid shows only within one request."""
    decoded, cache = Decoded([], Rejections()), cache or LayoutCache()
    for message in _resources(request):
        _decode(message, cache, now, decoded)
    return decoded.batches, decoded.rejections


def _resources(request: ExportMetricsServiceRequest) -> list[ResourceMetrics]:
    protobuf.check_resources(len(request.resource_metrics))
    return list(request.resource_metrics)


def _decode(
    message: ResourceMetrics, cache: LayoutCache, now: Micros, decoded: Decoded
) -> tuple[plans.Plan, plans.Names] | None:
    """Adds the message to `decoded`. Returns its plan, if that is good for later ones."""
    exported = relayed_dcgm.take(message, cache.exporters, now, decoded.rejections)
    (plan, names), (times, values) = plans.plan(message), plans.times_and_values(message)
    decoded.parts.extend(exported or [])
    decoded.parts.append(plans.fill(plan, names, times[plan.points], values[plan.points], now, decoded.rejections))
    return (plan, names) if exported is None else None
