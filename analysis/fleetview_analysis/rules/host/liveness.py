"""The times at which a host sent nothing: which of them count against it, and when it had simply left."""

from collections.abc import Iterator
from typing import NamedTuple

from fleetview_analysis.model import periods
from fleetview_analysis.model.faults import Fault
from fleetview_analysis.model.history import History, StateRun
from fleetview_analysis.model.periods import Period
from fleetview_core.catalog import causes
from fleetview_core.catalog.components import THE_HOST
from fleetview_core.model.facts import DEFAULT_INTERVAL, longest_gap
from fleetview_core.util.times import FOREVER, Micros, to_iso


class Gap(NamedTuple):
    # The first missed reading, and the next that came.
    start: Micros
    resumed: Micros | None
    interval: Micros
    # False before a declared host's first reading.
    after_reading: bool = True

    @property
    def period(self) -> Period:
        return self.start, self.resumed or FOREVER


def gaps(history: History) -> list[Gap]:
    found, declared = [], history.declared.since
    first = history.runs[0].first if history.runs else None
    if declared and (first is None or first - declared > longest_gap(DEFAULT_INTERVAL)):
        found.append(Gap(declared, first, DEFAULT_INTERVAL, after_reading=False))
    previous: StateRun | None = None
    for run in history.runs:
        if previous and run.first - previous.last > longest_gap(max(run.interval, previous.interval)):
            found.append(Gap(previous.last + previous.interval, run.first, previous.interval))
        if not previous or run.last > previous.last:
            previous = run
    if previous and history.quiet_until and history.quiet_until - previous.last > longest_gap(previous.interval):
        found.append(Gap(previous.last + previous.interval, None, previous.interval))
    return found


def absences(history: History, found: list[Gap]) -> list[Period]:
    """When it was not part of the fleet."""
    patience, now = history.declared.expires_after, history.quiet_until or 0
    away = [gap.period for gap in found if patience and (gap.resumed or now) - gap.start >= patience]
    for at in (at for at, gone in history.declared.departures if gone == THE_HOST):
        if not any(run.first <= at < run.last for run in history.runs):
            away.append((at, next((run.first for run in history.runs if run.first > at), FOREVER)))
    return periods.union(away)


def faults(history: History, found: list[Gap], excused: list[Period]) -> Iterator[Fault]:
    # An autoscaler gives no notice, so a host that stops reporting is taken to have left.
    for gap in found if history.declared.expires_after is None else ():
        if not periods.split([gap.period], excused)[1]:
            continue
        # Time in which nobody was listening is not held against the host.
        noticed = periods.within(history.watched, gap.start, gap.resumed or history.quiet_until or 0)
        if periods.length(noticed) <= longest_gap(gap.interval) - gap.interval:
            continue
        if gap.after_reading:
            summary = "no readings from this host"
            evidence = f"Last reading before the gap: {to_iso(gap.start - gap.interval)[:19]}Z"
        else:
            summary, evidence = "it has never reported", "Its pool's settings list it"
        yield Fault(causes.HOST_SILENT, THE_HOST, noticed[0][0], gap.resumed, summary, [evidence])
