"""Notices a host's clock being set back, and puts what the host then sends on the collector's time."""

from dataclasses import dataclass

import numpy as np
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.clocks import CLOCK_AHEAD
from fleetview_collector.model.batch import IngestBatch
from fleetview_collector.model.registry import ClockNote, Host
from fleetview_collector.store.state import records
from fleetview_core.model.facts import longest_gap
from fleetview_core.util.times import DAY, SECOND, Micros, format_duration, to_iso

# No spool holds readings this old.
_IMPLAUSIBLE = 365 * DAY


@dataclass
class _SetBack:
    # The last reading that was on time arrived then.
    since: Micros
    # The latest old reading, and when it arrived.
    stamp: Micros
    arrived: Micros
    # Zero until a second one has shown that it is no backlog.
    by: Micros = 0


class HostClocks:
    """For the writer's thread."""

    def __init__(self) -> None:
        self._set_back: dict[str, _SetBack] = {}
        # By host, until the writer takes them.
        self.notes: dict[str, ClockNote] = {}

    def correct(self, cursor: Cursor, host: Host, batch: IngestBatch, now: Micros) -> Micros | None:
        """Changes the batch's times. Returns the earliest time of any stored events that it has moved too."""
        facts, moved = batch.facts, None
        lead = max((event.at for event in facts.events), default=0) - now - host.ahead
        if lead > CLOCK_AHEAD:
            self.notes[host.name] = ClockNote(now, f"it stamped an event {format_duration(lead)} ahead")
        if batch.rows and host.newest:
            moved = self._follow(cursor, host, max(batch.rows.times.tolist()), facts.interval, now)
        state = self._set_back.get(host.name)
        if state is None or not state.by:
            return moved
        self.notes[host.name] = ClockNote(now, f"{format_duration(state.by + SECOND)} behind, and corrected")
        # What was stamped before the step may still be on its way, and is right as it is.
        first, last = state.since - state.by - facts.interval, now - state.by + facts.interval
        if batch.rows:
            stamps = batch.rows.times
            batch.rows.times = np.where((first <= stamps) & (stamps <= last), stamps + state.by, stamps)
        for event in (event for event in facts.events if first <= event.at <= last):
            event.at, event.last = event.at + state.by, event.last + state.by
        for snapshot in (snapshot for snapshot in facts.snapshots if first <= snapshot.at <= last):
            snapshot.at += state.by
        return moved

    def _follow(self, cursor: Cursor, host: Host, stamp: Micros, interval: Micros, now: Micros) -> Micros | None:
        is_present = abs(now - stamp) <= longest_gap(interval)
        if abs(stamp - host.newest) > _IMPLAUSIBLE and (is_present or host.was_prompt):
            self.notes[host.name] = ClockNote(now, f"it sent a reading dated {to_iso(min(stamp, host.newest))[:10]}")
        if is_present or stamp >= host.newest - longest_gap(interval) or host.lag or host.ahead or not host.was_prompt:
            self._set_back.pop(host.name, None)
            return None
        before = self._set_back.setdefault(host.name, _SetBack(host.arrived, stamp, now))
        waited, advanced = now - before.arrived, stamp - before.stamp
        before.stamp, before.arrived = stamp, now
        # A backlog comes newest first, or faster than it was read. Only a wrong clock keeps pace with the right one.
        keeps_pace = min(waited, advanced) >= interval // 2 and abs(advanced - waited) < interval // 2
        if not keeps_pace or abs(now - stamp - before.by) <= longest_gap(interval):
            return None
        before.by = now - stamp
        return records.shift_events(cursor, host.name, before.by, before.since, longest_gap(interval), now)
