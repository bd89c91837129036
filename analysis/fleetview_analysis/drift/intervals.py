"""Replays a group's history from some time on, and finds when each host was out of line."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from fleetview_analysis.drift import pending
from fleetview_analysis.drift.consensus import ROLLOUT_WINDOW, Deviation, ValueCounts, departure
from fleetview_analysis.drift.members import ComparedHost, KeySeries, KeyValue, Terms, step_at
from fleetview_core.config.baseline import Expectation
from fleetview_core.util.times import FOREVER, HOUR, Micros

# While a fleet first reports, the majority is whoever came first.
GATHERING = HOUR


class DriftInterval(NamedTuple):
    host: str
    series: KeySeries
    found: Deviation
    since: Micros
    # Earlier than `since` where it follows straight on from another of this key.
    began: Micros
    until: Micros = FOREVER
    # Hosts that were seen later showed it to be no drift.
    disproved: bool = False


class Replay(NamedTuple):
    # Those that end at or after the start of the replay, by their end.
    intervals: list[DriftInterval]
    # When the passing of time alone can next change them.
    due: Micros = FOREVER


class _Intervals:
    def __init__(self, series: KeySeries, earlier: Iterable[DriftInterval], start: Micros) -> None:
        self._series = series
        self._ended: list[DriftInterval] = []
        self.ongoing = {
            one.host: one._replace(until=FOREVER, disproved=False) for one in earlier if one.since < start <= one.until
        }

    def note(self, host: str, found: Deviation | None, at: Micros, disproved: bool = False) -> None:
        before = self.ongoing.get(host)
        if before and before.found == found:
            return
        if before:
            self._ended.append(self.ongoing.pop(host)._replace(until=at, disproved=disproved))
        if found:
            began = before.began if before and not disproved else at
            self.ongoing[host] = DriftInterval(host, self._series, found, at, began)

    def all(self) -> list[DriftInterval]:
        return [*self._ended, *self.ongoing.values()]


def departures(
    members: Mapping[str, ComparedHost],
    terms: Mapping[str, Terms],
    series: KeySeries,
    earlier: list[DriftInterval],
    start: Micros,
    now: Micros,
) -> Replay:
    """`earlier` are the last replay's intervals that reach `start`. A rollout under way is no interval."""
    counts, intervals = ValueCounts(series.key), _Intervals(series, earlier, start)
    declared: dict[str, Expectation] = {}
    timelines: dict[str, list[KeyValue]] = {}
    held: dict[str, KeyValue | None] = {}
    events: list[tuple[Micros, str]] = []
    due = FOREVER
    for host, member in members.items():
        measure, steps = terms[host].measure(series.key), member.steps_by_series.get(series)
        if not (measure and steps) or (measure is True and member.group.model is None):
            continue
        timelines[host] = steps
        step = held[host] = step_at(steps, start - 1)
        later = steps[bisect_left(steps, start, key=lambda step: step.since) :]
        events += [(one.since, host) for one in later]
        if isinstance(measure, Expectation):
            declared[host] = measure
            continue
        counts.set(host, step, bool(step and step.moved + ROLLOUT_WINDOW >= start))
        for lapse in {one.moved + ROLLOUT_WINDOW for one in (step, *later) if one and one.before is not None}:
            if lapse > now:
                due = min(due, lapse)
            elif lapse >= start:
                events.append((lapse, host))
    consensus = counts.consensus()
    for at, together in groupby(sorted(events), key=lambda event: event[0]):
        changed = dict.fromkeys(host for _, host in together)
        only_newcomers = all(timelines[host][0].since == at for host in changed)
        for host in changed:
            step = held[host] = step_at(timelines[host], at)
            if host not in declared:
                counts.set(host, step, bool(step and step.moved + ROLLOUT_WINDOW > min(at, now)))
        before, consensus = consensus, counts.consensus()
        for host in changed if consensus == before else timelines:
            found = departure(held[host], declared.get(host) or consensus)
            interval = intervals.ongoing.get(host)
            is_young = interval is not None and (members[host].config.imported or at - interval.since < GATHERING)
            intervals.note(host, None if found and found.kind == "rollout" else found, at, only_newcomers and is_young)
    return Replay(intervals.all(), due)


def warnings(members: Iterable[ComparedHost], series: KeySeries, earlier: list[DriftInterval], start: Micros) -> Replay:
    intervals = _Intervals(series, earlier, start)
    for member in members:
        for at in sorted(set(pending.moments(member, series.key, start))):
            change = pending.find(member, series.key, at)
            # With no driver loaded at all, the trouble has come, and has a cause of its own.
            is_ahead = change and change.expected != "none"
            intervals.note(
                member.host,
                Deviation("pending", change.expected, (change.actual,)) if change and is_ahead else None,
                at,
            )
    return Replay(sorted(intervals.all(), key=lambda interval: interval.until))
