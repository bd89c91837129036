"""What each point of one resource's metrics means. Both the general and the cached decoder fill rows by a plan."""

import math
from collections import Counter, defaultdict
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
from fleetview_core.catalog.components import GPU, KINDS, THE_HOST, Component, other_kinds
from fleetview_core.catalog.metrics import CELSIUS, HEARTBEAT, METRICS, PERCENT
from fleetview_core.model import wire
from fleetview_core.model.facts import MAX_GPUS_PER_HOST, NO_GPU, ComponentReading, Gpu, HostFacts
from fleetview_core.util import pci
from fleetview_core.util.times import Micros

# Every kind's metrics, each with its column among its kind's. Hosts share the GPUs' columns.
_CATALOGUE = [
    (kind, column, metric)
    for kind in (GPU, *other_kinds())
    for column, metric in enumerate(METRICS if kind == GPU else kind.metrics)
]
# By wire name, then `hw.type`: positions in the catalogue.
_BY_WIRE_NAME: defaultdict[str, dict[str, list[int]]] = defaultdict(dict)
for _position, (_kind, _, _metric) in enumerate(_CATALOGUE):
    _BY_WIRE_NAME[_metric.wire_name].setdefault(_kind.hw_type, []).append(_position)
_COLUMNS = np.array([column for _, column, _ in _CATALOGUE], np.int64)
_WIDTH = int(_COLUMNS.max()) + 1
# Each one's scale, lowest and highest value. A fraction far above 1 was sent in percent.
_BOUNDS = np.array(
    [
        (one.unit.per_wire, -100 if one.unit == CELSIUS else 0, 200 if one.unit == PERCENT else LARGEST_VALUE)
        for _, _, one in _CATALOGUE
    ],
    np.float64,
).T
_OTHER_SCALES = {"%", "mW", "kW", "mJ", "kJ", "Wh", "Hz", "kHz", "GHz", "K", "[degF]"}
_OTHER_SCALES |= {f"{prefix}{unit}" for prefix in ("k", "M", "G", "Ki", "Mi", "Gi") for unit in ("B", "By")}


@dataclass(slots=True)
class Plan:
    facts: HostFacts
    # The GPUs and the host, as they are stored. The other components follow them, each with the GPUs that it serves.
    gpus: tuple[str, ...]
    others: tuple[tuple[Component, tuple[str, ...]], ...]
    # For each point that is kept: its place among the gauge and sum points, its component's, and its metric's in the
    # catalogue.
    points: Integers
    component_index: Integers
    metrics: Integers
    rejected: dict[str, int]
    one_point_per_cell: bool
    # For each point that is kept: its column, and its scale, its lowest and its highest value.
    columns: Integers
    bounds: Floats

    @property
    def size(self) -> int:
        return len(self.gpus) + len(self.others)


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
    serves: dict[Component, tuple[str, ...]] = {}
    counts = Counter[str]()
    described: dict[str, Gpu] = {}
    kept: list[tuple[int, Component, int]] = []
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
                component, entry, served = _cell(metric.name, point, described)
                if component not in serves and counts[component.kind] >= MAX_GPUS_PER_HOST:
                    what = "GPUs" if component.kind == GPU.name else f"components of kind {component.kind}"
                    raise Unusable(f"more than {MAX_GPUS_PER_HOST:,} {what} on one host")
            except Unusable as why:
                rejections.add(str(why))
                continue
            counts[component.kind] += component not in serves
            serves[component] = served or serves.get(component, ())
            kept.append((position, component, entry))
    facts.gpus = [gpu for gpu in described.values() if GPU(gpu.id) in serves]
    own = {one: NO_GPU if one == THE_HOST else one.id for one in serves if one.kind in (GPU.name, THE_HOST.kind)}
    others = {one: served for one, served in serves.items() if one not in own}
    index = {component: number for number, component in enumerate([*own, *others])}
    cells = [(position, index[component], entry) for position, component, entry in kept]
    places, component_index, entries = np.array(cells, np.int64).reshape(-1, 3).T
    unique = len({cell[1:] for cell in cells}) == len(cells)
    return Plan(
        *(facts, tuple(own.values()), tuple(others.items()), places, component_index, entries),
        *(rejections.counts, unique, _COLUMNS[entries], _BOUNDS[:, entries].copy()),
    )


def _refusal(metric: otlp.Metric, kind: str | None) -> str | None:
    if metric.name not in _BY_WIRE_NAME:
        return f"unknown metric {metric.name[:100]}"
    if kind not in ("gauge", "sum"):
        return f"{metric.name} must be a gauge or a sum"
    _, _, known = _CATALOGUE[next(iter(_BY_WIRE_NAME[metric.name].values()))[0]]
    if metric.unit in _OTHER_SCALES:
        return f"{metric.name} must be in {known.unit.wire}, not {metric.unit}"
    is_delta = metric.sum.aggregation_temporality == otlp.AGGREGATION_TEMPORALITY_DELTA
    if is_delta and known.instrument == "counter":
        return f"{metric.name} must be cumulative"
    return None


def _cell(
    wire_name: str, point: otlp.NumberDataPoint, described: dict[str, Gpu]
) -> tuple[Component, int, tuple[str, ...]]:
    """Its component, its metric's position in the catalogue, and the GPUs that the component serves."""
    if point.WhichOneof("value") is None:
        raise Unusable(f"{wire_name} has no value")
    if wire_name == HEARTBEAT.wire_name:
        return THE_HOST, COLUMN[HEARTBEAT.key], ()
    found = resources.attributes(point.attributes)
    name = resources.name(found, wire.GPU_ID)
    if name is None:
        raise Unusable(f"{wire_name} has no {wire.GPU_ID}")
    by_type = _BY_WIRE_NAME[wire_name]
    # Without a type it is a GPU's, unless only another kind has this metric.
    entries = by_type.get(str(found.get(wire.HW_TYPE, next(iter(by_type)))))
    if entries is None:
        raise Unusable(
            f"{wire_name} is not of a {' or '.join('GPU' if one == GPU.hw_type else one for one in by_type)}"
        )
    kind = _CATALOGUE[entries[0]][0]
    if kind is GPU and name not in described and (wire.GPU_MODEL in found or wire.GPU_PCI in found):
        address = pci.normalise(resources.name(found, wire.GPU_PCI) or "")
        described[name] = Gpu(
            name, resources.name(found, wire.GPU_MODEL), address, serial=resources.name(found, wire.GPU_SERIAL)
        )
    key = ""
    for entry in entries:
        metric = _CATALOGUE[entry][2]
        key, value = metric.selector or ("", "")
        if not key or found.get(key, value if metric.default else None) == value:
            return kind(name), entry, tuple(str(found[wire.SERVES]).split(",")) if found.get(wire.SERVES) else ()
    raise Unusable(f"{wire_name} with {key} = {str(found.get(key))[:40]}")


def fill(plan: Plan, nanoseconds: Integers, raw: Floats, now: Micros, rejections: Rejections) -> IngestBatch | None:
    """`nanoseconds` and `raw` are of the plan's points."""
    host = plan.facts.host if plan.facts else None
    for reason, count in plan.rejected.items():
        rejections.add(reason, count, host)
    component_index, columns, times = plan.component_index, plan.columns, nanoseconds // 1000
    if not len(times):
        return None
    values, sane = _scaled(plan, raw)
    is_one_reading = plan.one_point_per_cell and not np.count_nonzero(times != times[0])
    if not (is_one_reading and 0 < times.item(0) <= now + MAX_CLOCK_LEAD and np.count_nonzero(sane) == len(sane)):
        timely = _timely(times, now)
        usable, is_one_reading = sane & timely, False
        rejections.add("no time, or a time over a day ahead of the collector's clock", int((~timely).sum()), host)
        for entry, count in zip(*np.unique(plan.metrics[timely & ~sane], return_counts=True), strict=True):
            rejections.add(f"{_CATALOGUE[entry][2].wire_name} is out of range or not a number", int(count), host)
        component_index, columns, times, values = (
            component_index[usable],
            columns[usable],
            times[usable],
            values[usable],
        )
    if not len(times):
        return None
    if is_one_reading:
        row_of_point, row_components, row_times = component_index, np.arange(plan.size), times[:1].repeat(plan.size)
    else:
        row_of_point, row_components, row_times = _readings(
            component_index, columns, times, same_reading_within(plan.facts.interval)
        )
    table = np.full((len(row_times), _WIDTH), np.nan)
    table[row_of_point, columns] = values
    return _batch(plan, row_components, row_times, table)


def fill_all(plans: list[Plan], nanoseconds: Integers, raw: Floats, now: Micros) -> list[IngestBatch | None]:
    """For plans that share their arrays, with a row of numbers each. None where `fill` has more to do."""
    model, times = plans[0], nanoseconds // 1000
    values, sane = _scaled(model, raw)
    usual = (sane & (times == times[:, :1])).all(axis=1) & _timely(times[:, 0], now) & model.one_point_per_cell
    rows = np.arange(model.size)
    tables = np.full((len(plans), len(rows), _WIDTH), np.nan)
    tables[:, model.component_index, model.columns] = values
    return [
        _batch(plan, rows, at, table) if is_usual and not plan.rejected else None
        for plan, is_usual, at, table in zip(
            plans, usual.tolist(), times[:, :1].repeat(len(rows), axis=1), tables, strict=True
        )
    ]


def _batch(plan: Plan, component_index: Integers, times: Integers, table: Floats) -> IngestBatch:
    """The rows are in the order of their components."""
    if not plan.others and len(METRICS) == _WIDTH:
        return IngestBatch(replace(plan.facts), Rows(plan.gpus, component_index, times, table))
    own, readings = int(np.searchsorted(component_index, len(plan.gpus))), []
    for number, at, row in zip(component_index[own:].tolist(), times[own:].tolist(), table[own:].tolist(), strict=True):
        component, serves = plan.others[number - len(plan.gpus)]
        cells = zip(KINDS[component.kind].metrics, row, strict=False)
        values = {metric.key: int(value) for metric, value in cells if not math.isnan(value)}
        readings.append(ComponentReading(component, at, values, serves))
    rows = Rows(plan.gpus, component_index[:own], times[:own], table[:own, : len(METRICS)]) if own else None
    return IngestBatch(replace(plan.facts, component_readings=readings), rows)


def _scaled(plan: Plan, raw: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """The values in their stored units, and which of them are in range."""
    scale, lowest, highest = plan.bounds
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.rint(raw * scale)
    return values, (values >= lowest) & (values <= highest)


def _timely(times: Integers, now: Micros) -> NDArray[np.bool_]:
    return (times > 0) & (times <= now + MAX_CLOCK_LEAD)


def _readings(
    component_index: Integers, columns: Integers, times: Integers, within: Micros
) -> tuple[Integers, Integers, Integers]:
    """Points of one component close in time are one reading, until a metric comes round again."""
    order = np.lexsort((times, component_index))
    row_of_point = np.empty(len(times), np.int64)
    rows: list[tuple[int, int]] = []
    filled: dict[int, int] = {}
    for point, component, column, at in zip(
        *(a.tolist() for a in (order, component_index[order], columns[order], times[order])), strict=True
    ):
        if not rows or rows[-1][0] != component or at - rows[-1][1] > within or filled.get(column, at) != at:
            rows.append((component, at))
            filled = {}
        filled[column] = at
        row_of_point[point] = len(rows) - 1
    row_components, row_times = np.array(rows, np.int64).T
    return row_of_point, row_components, row_times
