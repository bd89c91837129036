"""Corrects a live host's history for a clock that was wrong. What arrived when is known, whatever it was stamped."""

from msgspec.structs import replace

from fleetview_analysis.model import periods
from fleetview_analysis.model.history import StateRun
from fleetview_analysis.model.periods import Period
from fleetview_core.catalog.events import RESTARTS
from fleetview_core.model.facts import DriverEvent, longest_gap
from fleetview_core.util.times import DAY, HOUR, MINUTE, Micros

# Clocks that differ by less are taken to agree.
CLOCK_AHEAD = MINUTE
# A clock is usually set right within this time of a boot.
_BRIEF = 10 * MINUTE
_QUARTER, _AGES = 90 * DAY, 5 * 365 * DAY


def not_after_arrival(events: list[DriverEvent], ahead: Micros) -> list[DriverEvent]:
    """Nothing happened after it was heard of, nor after a restart that was heard of later.

    `ahead` is how far the host's readings now run ahead. Events that run ahead with them need no correction.
    """

    def is_early(event: DriverEvent) -> bool:
        return event.arrived > 0 and event.last > event.arrived + ahead + CLOCK_AHEAD

    restarts = [event for event in events if event.kind in RESTARTS and not is_early(event)]

    def corrected(event: DriverEvent) -> DriverEvent:
        before = max((one.at for one in restarts if one.arrived <= event.arrived), default=0)
        later = (one.at - 10_000 for one in restarts if one.arrived > event.arrived and one.at > before)
        # The last term, which is under 10 ms, keeps the order of those that arrived together.
        at = min([event.arrived + ahead, *later]) + (event.last - event.arrived) // 10**7
        return replace(event, at=min(event.at, at), last=at)

    return sorted((corrected(event) if is_early(event) else event for event in events), key=lambda event: event.at)


def may_be_stray(first: Micros, last: Micros, following: Micros) -> bool:
    """Of a host's earliest readings, given when its next came."""
    return following - last > (DAY if last - first < _BRIEF else _AGES)


def stray_readings(runs: list[StateRun], first_sent: Micros, listening: list[Period]) -> Period | None:
    """A host's earliest readings, where they lie so far from its others that they come from an unset clock.

    `first_sent` is the time on the first reading that the collector had from it, and `listening` is when it ran.
    """
    found = None
    first, last = (runs[0].first, runs[0].last) if runs else (0, 0)
    for run in runs:
        if run.first - last > max(DAY, longest_gap(run.interval)):
            is_remote = run.first - last > _QUARTER and not periods.within(listening, first, last + 1)
            if not (may_be_stray(first, last, run.first) and (is_remote or last + DAY < first_sent)):
                break
            found, first = (runs[0].first, last), run.first
        last = max(last, run.last)
    return found


def by_arrival(events: list[DriverEvent], stray: Period) -> list[DriverEvent]:
    """Faults that were stamped by the same unset clock are real all the same, unless a restart has followed."""
    if any(
        event.kind in RESTARTS and event.at > stray[1] + HOUR and event.arrived > _arrival(events, stray)
        for event in events
    ):
        return events
    moved = (
        replace(event, at=event.arrived, last=event.arrived)
        if event.kind not in RESTARTS and event.arrived and stray[0] - HOUR <= event.at <= stray[1] + HOUR
        else event
        for event in events
    )
    return sorted(moved, key=lambda event: event.at)


def _arrival(events: list[DriverEvent], stray: Period) -> Micros:
    return max((event.arrived for event in events if event.at <= stray[1] + HOUR), default=0)
