"""Host facts, through the OpenTelemetry SDK, to OTLP requests."""

import os
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.logs import LoggerProvider, LogRecordLimits, ReadableLogRecord
from opentelemetry.sdk.logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Gauge,
    InMemoryMetricReader,
    Metric,
    MetricProducer,
    NumberDataPoint,
    ScopeMetrics,
    Sum,
)
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from fleetview_core import __version__
from fleetview_core.catalog.metrics import BY_KEY, METRICS
from fleetview_core.model import wire
from fleetview_core.model.facts import HostFacts, Reading
from fleetview_core.util.times import Micros

_SCOPE = InstrumentationScope("fleetview", __version__)
_BY_WIRE_NAME = {metric.wire_name: metric for metric in METRICS}


class _Readings(MetricProducer):
    """Instruments would stamp points with the time of collection, and keep a lost GPU's last values alive."""

    def __init__(self, counting_since: Micros) -> None:
        self.pending: list[Reading] = []
        self._start = counting_since * 1000

    def produce(self, timeout_millis: float = 10_000) -> Iterable[ScopeMetrics]:
        points = defaultdict(list)
        for reading in self.pending:
            for key, value in reading.values.items():
                metric = BY_KEY[key]
                point = NumberDataPoint(
                    metric.attributes(reading.gpu), self._start, reading.at * 1000, metric.to_wire(value)
                )
                points[metric.wire_name].append(point)
        return [ScopeMetrics(_SCOPE, [_metric(name, found) for name, found in points.items()], "")]


def _metric(name: str, points: list[NumberDataPoint]) -> Metric:
    known = _BY_WIRE_NAME[name]
    if known.instrument == "gauge":
        return Metric(name, None, known.unit.wire, Gauge(points))
    return Metric(
        name, None, known.unit.wire, Sum(points, AggregationTemporality.CUMULATIVE, known.instrument == "counter")
    )


class Encoder:
    def __init__(self, host: HostFacts, boot_time: Micros) -> None:
        # Set for a host's applications, it would silence the agent.
        os.environ.pop("OTEL_SDK_DISABLED", None)
        resource = Resource(wire.resource_attributes(host))
        self._readings = _Readings(boot_time)
        self._reader = InMemoryMetricReader(metric_producers=[self._readings])
        self._meters = MeterProvider([self._reader], resource, shutdown_on_exit=False)
        self._layout: object = None
        self._request: Any = None
        self._points: list[tuple[Any, int, str, int]] = []
        self._records = InMemoryLogRecordExporter()
        limits = LogRecordLimits(
            max_attributes=512, max_log_record_attributes=512, max_log_record_attribute_length=4096
        )
        self._loggers = LoggerProvider(resource, shutdown_on_exit=False, log_record_limits=limits)
        self._loggers.add_log_record_processor(SimpleLogRecordProcessor(self._records))
        self._logger = self._loggers.get_logger(_SCOPE.name, _SCOPE.version)

    def metrics(self, readings: list[Reading]) -> bytes:
        """The SDK lays a request out; while the same metrics come round again, only its numbers are replaced."""
        layout = [(reading.gpu, tuple(reading.values)) for reading in readings]
        if layout != self._layout:
            self._lay_out(readings)
            self._layout = layout
        for point, position, key, per_wire in self._points:
            reading = readings[position]
            point.time_unix_nano = reading.at * 1000
            if per_wire == 1:
                point.as_int = reading.values[key]
            else:
                point.as_double = reading.values[key] / per_wire
        return bytes(self._request.SerializeToString())

    def logs(self, facts: HostFacts) -> bytes:
        """Empty when there is nothing but readings."""
        for record in wire.log_records(facts):
            self._logger.emit(
                timestamp=record.at * 1000, event_name=record.event_name, attributes=record.attributes, body=record.body
            )
        records: tuple[ReadableLogRecord, ...] = self._records.get_finished_logs()
        self._records.clear()
        return bytes(encode_logs(records).SerializeToString()) if records else b""

    def _lay_out(self, readings: list[Reading]) -> None:
        self._readings.pending = readings
        collected: Any = self._reader.get_metrics_data()
        self._request = encode_metrics(collected)
        metrics = self._request.resource_metrics[0].scope_metrics[0].metrics
        points = {metric.name: iter(metric.gauge.data_points or metric.sum.data_points) for metric in metrics}
        self._points = [
            (next(points[BY_KEY[key].wire_name]), position, key, BY_KEY[key].unit.per_wire)
            for position, reading in enumerate(readings)
            for key in reading.values
        ]
