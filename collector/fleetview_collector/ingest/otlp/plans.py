"""What each point of one resource's metrics means. Both the general and the cached decoder fill rows by a plan."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
from opentelemetry.proto.metrics.v1 import metrics_pb2 as otlp

from fleetview_collector.ingest.otlp import resources
from fleetview_collector.ingest.otlp.resources import Unusable
from fleetview_collector.model.batch import (
    COLUMN,
    LARGEST_VALUE,
    MAX_CLOCK_LEAD,
    Floats,
    IngestBatch,
    Integers,
    Rejections,
    Rows,
    same_reading_within,
)
from fleetview_core.catalog.metrics import CELSIUS, HEARTBEAT, HOST, METRICS, PERCENT, Metric
from fleetview_core.model import wire
from fleetview_core.model.facts import MAX_GPUS_PER_HOST, Gpu, HostFacts
from fleetview_core.util import pci
from fleetview_core.util.times import Micros

_BY_WIRE_NAME: defaultdict[str, list[Metric]] = defaultdict(list)
for _metric in METRICS:
    _BY_WIRE_NAME[_metric.wire_name].append(_metric)
_OTHER_SCALES = {"%", "mW", "kW", "mJ", "kJ", "Wh", "Hz", "kHz", "GHz", "K", "[degF]"}
_OTHER_SCALES |= {f"{prefix}{unit}" for prefix in ("k", "M", "G", "Ki", "Mi", "Gi") for unit in ("B", "By")}
_LOWEST = np.array([-100 if metric.unit == CELSIUS else 0 for metric in METRICS], np.float64)
_SCALE = np.array([metric.unit.per_wire for metric in METRICS], np.float64)
# A fraction far above 1 was sent in percent.
_LIMIT = np.array([200 if metric.unit == PERCENT else LARGEST_VALUE for metric in METRICS], np.float64)
_BOUNDS = np.array([_SCALE, _LOWEST, _LIMIT])


@dataclass(slots=True)
class Plan:
    facts: HostFacts
    gpus: tuple[str, ...]
    # For each point that is kept: its place among the gauge and sum points, its GPU, and its column.
    points: Integers
    gpu_index: Integers
    columns: Integers
    rejected: dict[str, int]
    one_point_per_cell: bool
    # For each point that is kept: its scale, its lowest and its highest value.
    bounds: Floats


def number_points(message: otlp.ResourceMetrics) -> Iterator[otlp.NumberDataPoint]:
    for scope in message.scope_metrics:
        for metric in scope.metrics:
            yield from metric.gauge.data_points or metric.sum.data_points


def times_and_values(message: otlp.ResourceMetrics) -> tuple[Integers, Floats]:
    points = list(number_points(message))
    times = np.array([point.time_unix_nano for point in points], np.uint64).view(np.int64)
    return times, np.array([point.as_double or point.as_int for point in points], np.float64)


def plan(message: otlp.ResourceMetrics) -> Plan:
    rejections, refusal = Rejections(), None
    try:
        facts = resources.host_of(message.resource)
    except Unusable as why:
        facts, refusal = HostFacts(""), str(why)
    gpus: dict[str, int] = {}
    described: dict[str, Gpu] = {}
    kept: list[tuple[int, int, int]] = []
    position = -1
    for metric in (metric for scope in message.scope_metrics for metric in scope.metrics):
        kind = metric.WhichOneof("data")
        points: Sequence[Any] = getattr(metric, kind).data_points if kind else []
        reason = refusal or _refusal(metric, kind)
        if reason:
            rejections.add(reason, len(points))
            position += len(points) if kind in ("gauge", "sum") else 0
            continue
        for point in points:
            position += 1
            if point.flags & otlp.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK:
                continue
            try:
                gpu, column = _cell(metric.name, point, described)
                if gpu not in gpus and gpu != HOST and len(gpus) - (HOST in gpus) >= MAX_GPUS_PER_HOST:
                    raise Unusable(f"more than {MAX_GPUS_PER_HOST:,} GPUs on one host")
            except Unusable as why:
                rejections.add(str(why))
                continue
            kept.append((position, gpus.setdefault(gpu, len(gpus)), column))
    facts.gpus = [gpu for gpu in described.values() if gpu.id in gpus]
    places, gpu_index, columns = np.array(kept, np.int64).reshape(-1, 3).T
    unique = len({cell[1:] for cell in kept}) == len(kept)
    return Plan(facts, tuple(gpus), places, gpu_index, columns, rejections.counts, unique, _BOUNDS[:, columns].copy())


def _refusal(metric: otlp.Metric, kind: str | None) -> str | None:
    if metric.name not in _BY_WIRE_NAME:
        return f"unknown metric {metric.name[:100]}"
    if kind not in ("gauge", "sum"):
        return f"{metric.name} must be a gauge or a sum"
    if metric.unit in _OTHER_SCALES:
        return f"{metric.name} must be in {_BY_WIRE_NAME[metric.name][0].unit.wire}, not {metric.unit}"
    is_delta = metric.sum.aggregation_temporality == otlp.AGGREGATION_TEMPORALITY_DELTA
    if is_delta and _BY_WIRE_NAME[metric.name][0].instrument == "counter":
        return f"{metric.name} must be cumulative"
    return None


def _cell(wire_name: str, point: otlp.NumberDataPoint, described: dict[str, Gpu]) -> tuple[str, int]:
    if point.WhichOneof("value") is None:
        raise Unusable(f"{wire_name} has no value")
    if wire_name == HEARTBEAT.wire_name:
        return HOST, COLUMN[HEARTBEAT.key]
    found = resources.attributes(point.attributes)
    gpu = resources.name(found, wire.GPU_ID)
    if gpu is None:
        raise Unusable(f"{wire_name} has no {wire.GPU_ID}")
    if found.get("hw.type", "gpu") != "gpu":
        raise Unusable(f"{wire_name} is not of a GPU")
    if gpu not in described and (wire.GPU_MODEL in found or wire.GPU_PCI in found):
        address = pci.normalise(resources.name(found, wire.GPU_PCI) or "")
        described[gpu] = Gpu(
            gpu, resources.name(found, wire.GPU_MODEL), address, serial=resources.name(found, wire.GPU_SERIAL)
        )
    key = ""
    for metric in _BY_WIRE_NAME[wire_name]:
        key, value = metric.selector or ("", "")
        if not key or found.get(key, value if metric.default else None) == value:
            return gpu, COLUMN[metric.key]
    raise Unusable(f"{wire_name} with {key} = {str(found.get(key))[:40]}")


def fill(plan: Plan, nanoseconds: Integers, raw: Floats, now: Micros, rejections: Rejections) -> IngestBatch | None:
    """`nanoseconds` and `raw` are of the plan's points."""
    host = plan.facts.host if plan.facts else None
    for reason, count in plan.rejected.items():
        rejections.add(reason, count, host)
    gpu_index, columns, times = plan.gpu_index, plan.columns, nanoseconds // 1000
    if not len(times):
        return None
    values, sane = _scaled(plan, raw)
    is_one_reading = plan.one_point_per_cell and not np.count_nonzero(times != times[0])
    if not (is_one_reading and 0 < times.item(0) <= now + MAX_CLOCK_LEAD and np.count_nonzero(sane) == len(sane)):
        timely = _timely(times, now)
        usable, is_one_reading = sane & timely, False
        rejections.add("no time, or a time over a day ahead of the collector's clock", int((~timely).sum()), host)
        for column in np.unique(columns[timely & ~sane]):
            count = int((timely & ~sane & (columns == column)).sum())
            rejections.add(f"{METRICS[column].wire_name} is out of range or not a number", count, host)
        gpu_index, columns, times, values = gpu_index[usable], columns[usable], times[usable], values[usable]
    if not len(times):
        return None
    if is_one_reading:
        row_of_point, row_gpus, row_times = gpu_index, np.arange(len(plan.gpus)), times[:1].repeat(len(plan.gpus))
    else:
        row_of_point, row_gpus, row_times = _readings(
            gpu_index, columns, times, same_reading_within(plan.facts.interval)
        )
    table = np.full((len(row_times), len(METRICS)), np.nan)
    table[row_of_point, columns] = values
    return IngestBatch(replace(plan.facts), Rows(plan.gpus, row_gpus, row_times, table))


def fill_all(plans: list[Plan], nanoseconds: Integers, raw: Floats, now: Micros) -> list[IngestBatch | None]:
    """For plans that share their arrays, with a row of numbers each. None where `fill` has more to do."""
    model, times = plans[0], nanoseconds // 1000
    values, sane = _scaled(model, raw)
    usual = (sane & (times == times[:, :1])).all(axis=1) & _timely(times[:, 0], now) & model.one_point_per_cell
    gpus = np.arange(len(model.gpus))
    tables = np.full((len(plans), len(gpus), len(METRICS)), np.nan)
    tables[:, model.gpu_index, model.columns] = values
    return [
        IngestBatch(replace(plan.facts), Rows(plan.gpus, gpus, at, table)) if is_usual and not plan.rejected else None
        for plan, is_usual, at, table in zip(
            plans, usual.tolist(), times[:, :1].repeat(len(gpus), axis=1), tables, strict=True
        )
    ]


def _scaled(plan: Plan, raw: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """The values in their stored units, and which of them are in range."""
    scale, lowest, highest = plan.bounds
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.rint(raw * scale)
    return values, (values >= lowest) & (values <= highest)


def _timely(times: Integers, now: Micros) -> NDArray[np.bool_]:
    return (times > 0) & (times <= now + MAX_CLOCK_LEAD)


def _readings(
    gpu_index: Integers, columns: Integers, times: Integers, within: Micros
) -> tuple[Integers, Integers, Integers]:
    """Points of one GPU close in time are one reading, until a metric comes round again."""
    order = np.lexsort((times, gpu_index))
    row_of_point = np.empty(len(times), np.int64)
    rows: list[tuple[int, int]] = []
    filled: dict[int, int] = {}
    for point, gpu, column, at in zip(
        *(a.tolist() for a in (order, gpu_index[order], columns[order], times[order])), strict=True
    ):
        if not rows or rows[-1][0] != gpu or at - rows[-1][1] > within or filled.get(column, at) != at:
            rows.append((gpu, at))
            filled = {}
        filled[column] = at
        row_of_point[point] = len(rows) - 1
    row_gpus, row_times = np.array(rows, np.int64).T
    return row_of_point, row_gpus, row_times
