"""dcgm-exporter's metrics over OTLP, as the OpenTelemetry Collector's Prometheus receiver relays them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp
from opentelemetry.proto.resource.v1.resource_pb2 import Resource

from fleetview_collector.ingest import dcgm_batches
from fleetview_collector.ingest.otlp import resources
from fleetview_collector.ingest.otlp.resources import Unusable
from fleetview_collector.model.batch import MAX_CLOCK_LEAD, IngestBatch, Rejections
from fleetview_core.model import wire
from fleetview_core.model.facts import HostFacts
from fleetview_core.parsers.dcgm import values
from fleetview_core.parsers.dcgm.previous import PreviousScrapes
from fleetview_core.parsers.dcgm.values import Labels, Sample
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import Micros

_EXPORTERS = ("dcgm_fi_", "dcgm_exp_")
# What every scrape brings along. Refusing it would fill the relay's log.
_INCIDENTAL = (*_EXPORTERS, "scrape_", "go_", "process_", "promhttp_")
_ADDRESSES = ("server_address", "net_host_name", "service_instance_id", "instance")


def take(
    message: otlp.ResourceMetrics, memory: PreviousScrapes, now: Micros, rejections: Rejections
) -> list[IngestBatch] | None:
    """Removes the exporter's metrics from the message. None if it has none."""
    if not any(
        metric.name.lower().startswith(_EXPORTERS) for scope in message.scope_metrics for metric in scope.metrics
    ):
        return None
    taken = []
    for scope in message.scope_metrics:
        for position in reversed(range(len(scope.metrics))):
            if (name := scope.metrics[position].name.lower()) == "up" or name.startswith(_INCIDENTAL):
                taken.append(scope.metrics.pop(position))
    shared = _labels(message.resource.attributes)
    by_host = defaultdict(list)
    for host, sample in _samples(taken, shared, now, rejections):
        by_host[host].append(sample)
    found = []
    for host, samples in by_host.items():
        try:
            facts = _facts(message.resource, host)
            stated = any(pair.key == wire.INTERVAL for pair in message.resource.attributes)
            found.append(dcgm_batches.of(facts, samples, memory, facts.interval if stated else None))
        except (Unusable, FleetviewError) as why:
            rejections.add(str(why), len(samples))
    return found


def _samples(
    metrics: list[otlp.Metric], shared: Labels, now: Micros, rejections: Rejections
) -> Iterator[tuple[str, Sample]]:
    known: dict[tuple[bytes, ...], tuple[Labels, str | None, bool]] = {}
    for metric in metrics:
        if not (field := values.field_of(metric.name)):
            continue
        points = metric.gauge.data_points or metric.sum.data_points
        if metric.sum.aggregation_temporality == otlp.AGGREGATION_TEMPORALITY_DELTA:
            rejections.add(f"{metric.name} must be cumulative", len(points))
            continue
        for point in points:
            if point.flags & otlp.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK:
                continue
            key = tuple(pair.SerializeToString() for pair in point.attributes)
            if key not in known:
                merged = {**shared, **_labels(point.attributes)}
                known[key] = merged, _host(merged), values.gpu_of(merged) is not None
            (labels, host, is_gpu), at = known[key], point.time_unix_nano // 1000
            if not 0 < at <= now + MAX_CLOCK_LEAD:
                rejections.add("no time, or a time over a day ahead of the collector's clock")
            elif point.WhichOneof("value") is None:
                rejections.add(f"{metric.name} has no value")
            elif not is_gpu:
                rejections.add(f"{metric.name} has no UUID or gpu label")
            elif not host:
                rejections.add(f"no Hostname label, and the resource has no {wire.HOST_NAME}")
            else:
                yield host, Sample(field, labels, point.as_double or point.as_int, at)


def _labels(pairs: Iterable[KeyValue]) -> dict[str, str]:
    """Under Prometheus's spelling."""
    return {
        key.replace(".", "_"): str(value) for key, value in resources.attributes(pairs).items() if value is not None
    }


def _host(labels: Labels) -> str | None:
    """The exporter's word comes first, since `host.name` may be the relay's own."""
    address = next((labels[key] for key in _ADDRESSES if labels.get(key)), "")
    named = values.host_of(labels) or labels.get("host_name") or values.address_of(address)
    return named or labels.get("Hostname") or labels.get("hostname")


def _facts(resource: Resource, host: str) -> HostFacts:
    own = Resource(attributes=resource.attributes)
    own.attributes.add(key=wire.HOST_NAME).value.string_value = host
    # The machine id, too, may be the relay's.
    return replace(resources.host_of(own), machine_id=None)
