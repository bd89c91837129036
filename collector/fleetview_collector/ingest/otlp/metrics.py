"""Metric requests to batches."""

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1.metrics_pb2 import ResourceMetrics

from fleetview_collector.ingest.otlp import plans, protobuf, relayed_dcgm
from fleetview_collector.ingest.otlp.layouts import LayoutCache
from fleetview_collector.model.batch import IngestBatch, Rejections
from fleetview_core.util.times import Micros


def decode(body: bytes, cache: LayoutCache, now: Micros) -> tuple[list[IngestBatch], Rejections]:
    """Layouts are cached by resource, so a backlog sent as one request is as cheap as its parts."""
    parts = protobuf.resources(body)
    if parts is None:
        return decode_message(ExportMetricsServiceRequest.FromString(body), now, cache)
    batches, rejections = [], Rejections()
    for start, end in parts:
        serialised = body[start:end]
        if known := cache.lookup(serialised):
            batches.append(plans.fill(*known, now, rejections))
        else:
            message = ResourceMetrics.FromString(serialised)
            exported = relayed_dcgm.take(message, cache.exporters, now, rejections)
            plan = plans.plan(message)
            numbers = cache.learn(serialised, plan) if exported is None else None
            batches += exported or []
            batches.append(
                plans.fill(plan, *numbers, now, rejections) if numbers else _fill(plan, message, now, rejections)
            )
    return [batch for batch in batches if batch], rejections


def decode_message(
    request: ExportMetricsServiceRequest, now: Micros, cache: LayoutCache | None = None
) -> tuple[list[IngestBatch], Rejections]:
    """The general decoder. Without the cache, a change in dcgm-exporter's Xid shows only within one request."""
    protobuf.check_resources(len(request.resource_metrics))
    rejections, exporters = Rejections(), (cache or LayoutCache()).exporters
    batches: list[IngestBatch | None] = []
    for message in request.resource_metrics:
        batches += relayed_dcgm.take(message, exporters, now, rejections) or []
        batches.append(_fill(plans.plan(message), message, now, rejections))
    return [batch for batch in batches if batch], rejections


def _fill(plan: plans.Plan, message: ResourceMetrics, now: Micros, rejections: Rejections) -> IngestBatch | None:
    times, values = plans.times_and_values(message)
    return plans.fill(plan, times[plan.points], values[plan.points], now, rejections)
