"""One GPU's readings over a period, beside its siblings', in as many steps as a chart can show."""

import math

import numpy as np
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.model.batch import Floats
from fleetview_collector.model.registry import Device
from fleetview_collector.model.selection import Selection
from fleetview_collector.queries import listings
from fleetview_collector.store.samples import past_readings
from fleetview_collector.store.samples.sealed import ROLLUP_STEP
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import records
from fleetview_core import schemas
from fleetview_core.catalog.metrics import Metric
from fleetview_core.format import event_rows, wording
from fleetview_core.model.facts import longest_gap
from fleetview_core.util.times import SECOND, Micros, to_iso

MOST_MARKS = 200


def of(
    cursor: Cursor,
    fleet: FleetSnapshot,
    device: Device,
    metrics: list[Metric],
    since: Micros,
    until: Micros,
    points: int,
) -> schemas.Series:
    # Steps lie on a fixed grid, so that a chart does not shimmer as time passes.
    step = max(SECOND, -(-(until - since) // (max(2, points) - 1) // SECOND) * SECOND)
    step = -(-step // ROLLUP_STEP) * ROLLUP_STEP if step >= ROLLUP_STEP else step
    since -= since % step
    siblings = [
        one.key
        for one in fleet.registry.host_of(device).gpus
        if one is not device and one.gpu.model == device.gpu.model
    ]
    means, interval = past_readings.means(cursor, [device.key, *siblings], metrics, since, until, step)
    curves = {}
    for number, metric in enumerate(metrics):
        values = means[:, :, number] / metric.unit.per_column
        others = values[1:] if siblings else np.full_like(values, np.nan)
        curves[metric.column] = schemas.Curve(
            own=_listed(values[0]),
            siblings_low=_listed(np.fmin.reduce(others)),
            siblings_high=_listed(np.fmax.reduce(others)),
        )
    return schemas.Series(
        since=to_iso(since),
        step_seconds=step / SECOND,
        gap_seconds=max(longest_gap(interval), step) / SECOND,
        metrics=curves,
        marks=_marks(cursor, fleet, device, since, until),
    )


def _listed(values: Floats) -> list[float | None]:
    return [None if math.isnan(value) else round(value, 1) for value in values.tolist()]


def _marks(
    cursor: Cursor, fleet: FleetSnapshot, device: Device, since: Micros, until: Micros
) -> list[schemas.TimelineEntry]:
    host, gpu = fleet.registry.host_of(device), device.gpu.id
    selection = Selection([host.name], since, until, limit=MOST_MARKS)
    marks = []
    for first, *_ in event_rows.grouped(listings.event_page(cursor, fleet, selection, gpu=gpu)["items"][::-1]):
        summary = f"{wording.code_name(first['kind'], first['code'])}: {first['meaning']}"
        marks.append(schemas.TimelineEntry(ts=first["ts"], kind=first["severity"], summary=summary))
    logged = {mark["ts"] for mark in marks}
    for one in listings.incident_page(cursor, fleet, selection, None, True, until)["items"]:
        on_it = any(subject["host"] == host.name and subject["gpu"] in (gpu, None) for subject in one["subjects"])
        if on_it and not one["children"] and one["opened"] >= to_iso(since) and one["opened"] not in logged:
            marks.append(schemas.TimelineEntry(ts=one["opened"], kind=one["severity"], summary=one["cause"]))
    for at, kind in records.milestones(cursor, [host.name], since, until).get(host.name, [])[-MOST_MARKS:]:
        marks.append(schemas.TimelineEntry(ts=to_iso(at), kind="change", summary=str(kind)))
    (config,) = fleet.configs(cursor, [host])
    for change in (change for change in config.changes(since, until) if change.gpu in ("", gpu)):
        marks.append(
            schemas.TimelineEntry(ts=to_iso(change.at), kind="change", summary=f"{change.key}: {change.after}")
        )
    return sorted(marks, key=lambda mark: mark["ts"])[-MOST_MARKS:]
