"""The past as Rich text: availability, events, Xid rates and a GPU's history."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fleetview_core import schemas
from fleetview_core.catalog.metrics import GPU_METRICS, Use
from fleetview_core.format import wording
from fleetview_core.util import hostlists, times
from fleetview_core.util.times import Micros
from fleetview_tui.render import common
from fleetview_tui.render.chart import Chart, Line
from fleetview_tui.render.common import labelled, marked, plain

LATEST_INCIDENTS, LATEST_LINES = 10, 20

_BY_COLUMN = {metric.column: metric for metric in GPU_METRICS}
_WEAR = {metric.column for metric in GPU_METRICS if Use.WEAR in metric.uses}


def figures_table(rows: list[list[str]], numbers_from: int) -> Table:
    grid = Table(box=None, pad_edge=False, header_style="bold")
    for column, heading in enumerate(rows[0]):
        grid.add_column(heading, justify="right" if column >= numbers_from else "left", overflow="fold")
    for row in rows[1:]:
        grid.add_row(*map(plain, row))
    return grid


def availability_headline(found: schemas.AvailabilityFigures) -> Text:
    line = plain(f"{wording.percent(found['availability'])} available", "bold")
    more = f"; {wording.hours(found['unavailable_seconds'])} GPU-hours lost; {wording.outages(found)}"
    line.append(more, "not bold")
    return line


def availability(found: schemas.Availability) -> RenderableType:
    period = f"{_local(found['since'])} to {_local(found['until'])}"
    if found["usable"] is None and not found["maintenance_seconds"]:
        return plain("No live host reported in this period. Imported recordings do not count towards availability.")
    parts: list[RenderableType] = [
        Group(availability_headline(found), plain(f"{period}. {wording.observed(found)}", "dim"))
    ]
    parts += [figures_table(wording.availability_table(found["by"], found["groups"]), 1)] if found["groups"] else []
    notes = wording.availability_notes(found)
    return common.spaced([*parts, Group(*map(plain, notes))] if notes else parts)


def usable_chart(found: schemas.Availability, height: int, present: schemas.GpuCounts | None = None) -> RenderableType:
    """The share of expected GPUs that were available, under a line that names it. It ends at `present`."""
    points = found["timeline"]
    if len(points) < 2:
        return ""
    since, step = times.from_iso(points[0]["ts"]), times.from_iso(points[1]["ts"]) - times.from_iso(points[0]["ts"])
    usable = [None if point["usable"] is None else 100 * point["usable"] for point in points]
    # A step is a mean over many minutes, in which an outage that has just begun would not show.
    if present and (expected := present["total"] - present["maintenance"]):
        usable[-1] = 100 * present["available"] / expected
    period = times.format_duration(times.from_iso(found["until"]) - since)
    title = Text.assemble(("% of GPUs usable", "bold"), (f"  over {period}", "dim"))
    return Group(
        title, Chart(since, step, [Line(usable, "green")], step, least_range=2, ceiling=100, height=height - 1)
    )


def xid_rates(rates: list[schemas.XidRate], by: str) -> RenderableType:
    if not rates:
        return plain("No Xids.")
    return common.spaced([figures_table(wording.xid_table(by, rates), 2), *map(plain, wording.xid_notes(rates))])


def first_fault(fault: schemas.Incident, jobs: list[str], now: Micros) -> RenderableType:
    more = [("Jobs hit", plain(", ".join(jobs)))] if jobs else []
    return Group(plain("First fault", "bold"), common.incident(fault, now, evidence=False, more=more))


def events(rows: list[list[schemas.Event]], now: Micros) -> RenderableType:
    """Each row's events are alike."""
    if not rows:
        return plain("No driver events.")
    return common.table(("Time", "Host", "PCI", "Event"), (_event_cells(row, now) for row in rows))


def event_name(row: list[schemas.Event]) -> str:
    count = sum(event["count"] for event in row)
    return wording.code_name(row[0]["kind"], row[0]["code"]) + (f" ×{count:,}" if count > 1 else "")


def _event_cells(row: list[schemas.Event], now: Micros) -> list[Text]:
    first, gpus = row[0], {(event["host"], event["pci"]) for event in row}
    who = [f"pid {first['pid']}" if first["pid"] and len(gpus) == 1 else None, first["process"], first["job"]]
    return [
        plain(times.format_local(times.from_iso(first["ts"]), now)),
        common.cut(plain(hostlists.fold(host for host, _ in gpus)), 40 if len(gpus) > 1 else 253),
        plain(first["pci"] if len(gpus) == 1 else f"{len(gpus):,} GPUs"),
        Text.assemble(
            marked(first["severity"], event_name(row)),
            plain(f": {first['meaning']}"),
            plain(f" ({', '.join(filter(None, who))})" if any(who) else "", "dim"),
        ),
    ]


def gpu_history(found: schemas.GpuHistory, everything: bool) -> RenderableType:
    """Its times are in UTC, since it is sent to other people."""
    state = "recording" if found["imported"] else found["state"]
    title = Text.assemble(
        marked(state), plain(f"  {found['model'] or 'GPU'}", "bold"), plain(f"  {', '.join(found['causes'])}")
    )
    facts = [("UUID", plain(found["gpu"])), ("Serial", plain(found["serial"]))]
    facts.append(("VBIOS", plain(found["config"].get("gpu.vbios"))))
    facts += [("Host", _placement(place)) for place in found["placements"]]
    if found["availability"]["availability"] is not None:
        facts.append(("Availability", availability_headline(found["availability"])))
    parts: list[RenderableType] = [Group(title, labelled(facts))]
    if found["siblings"]:
        when = "Now" if not found["stale"] else f"At its last reading, {_utc(found['last_seen'])}"
        parts.append(_titled(when, [_against_siblings(one) for one in found["siblings"]]))
    last = found["last_answer"]
    metrics = last["metrics"] if last else found["metrics"]
    wear = [(_BY_COLUMN[key].label, f"{value:,}") for key, value in metrics.items() if key in _WEAR]
    when = f" when it last answered, {_utc(last['time'])}" if last else ""
    parts += [_titled(f"Counters{when}", wear)] if wear else []
    incidents = [(_utc(one["opened"]), _past_incident(one)) for one in found["incidents"]]
    lines = [(_utc(e["ts"]), e["message"] + (f" (×{e['count']:,})" if e["count"] > 1 else "")) for e in found["events"]]
    changes = [(_utc(change["ts"]), change["summary"]) for change in found["changes"]]
    for name, rows, most in (
        ("Incidents", incidents, LATEST_INCIDENTS),
        ("Driver messages", lines, LATEST_LINES),
        ("Changes", changes, LATEST_INCIDENTS),
    ):
        if len(rows) > most and not everything:
            name, rows = f"{name} (the latest {most} of {len(rows):,}; see --history)", rows[-most:]
        parts.append(_titled(name, rows) if rows else plain(f"{name}: none", "dim"))
    return common.spaced(parts)


def _titled(title: str, rows: list[tuple[str, str]]) -> RenderableType:
    return common.titled(title, labelled((label, plain(text)) for label, text in rows))


def _placement(place: schemas.Placement) -> Text:
    slot = ", ".join(filter(None, (None if place["index"] is None else f"GPU {place['index']}", place["pci"])))
    seen = f"  {_utc(place['first_seen'])[:10]} to {_utc(place['last_seen'])[:10]}" if place["first_seen"] else ""
    return Text.assemble(plain(place["host"] + (f" ({slot})" if slot else "")), plain(seen, "dim"))


def _against_siblings(compared: schemas.Comparison) -> tuple[str, str]:
    metric = _BY_COLUMN[compared["metric"]]
    low, high, unit = compared["siblings_low"], compared["siblings_high"], metric.unit.shown
    return metric.label, f"{compared['value']:,.0f} {unit}; the host's other GPUs {low:,.0f} to {high:,.0f}"


def _past_incident(incident: schemas.Incident) -> str:
    lasted = incident["closed"] and common.age(incident["opened"], times.from_iso(incident["closed"]))
    how_long = f"for {lasted}" if lasted else "open"
    return f"{incident['cause']} on {hostlists.fold(incident['hosts'])}, {how_long}: {incident['summary']}"


def _utc(iso: str | None) -> str:
    return f"{iso[:19]}Z" if iso else wording.NO_VALUE


def _local(iso: str) -> str:
    return f"{times.to_datetime(times.from_iso(iso)).astimezone():%Y-%m-%d %H:%M}"
