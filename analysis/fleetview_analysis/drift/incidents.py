"""Gathers intervals into incidents: one for each cause, however many keys and hosts it touches."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from fleetview_analysis.diagnosis.describe import MAX_EVIDENCE_LINES
from fleetview_analysis.drift import keys, pending, wording
from fleetview_analysis.drift.intervals import DriftInterval
from fleetview_analysis.drift.members import ComparedHost
from fleetview_analysis.model.incidents import FLEET, Impact, Incident
from fleetview_core.catalog.causes import CONFIG_DRIFT, Confidence
from fleetview_core.catalog.components import THE_HOST
from fleetview_core.util import hostlists
from fleetview_core.util.times import FOREVER, Micros


class DriftGroup(NamedTuple):
    incident: Incident
    intervals: list[DriftInterval]


class _Overlap(NamedTuple):
    since: Micros
    until: Micros
    intervals: list[DriftInterval]


def groups(intervals: Iterable[DriftInterval], members: Mapping[str, ComparedHost], topic: str) -> list[DriftGroup]:
    """A host's intervals that touch are one. Hosts that went out of line in the same way, and overlap, are one too."""
    by_host, alike = defaultdict(list), defaultdict(list)
    for interval in intervals:
        by_host[interval.host].append(_Overlap(interval.since, interval.until, [interval]))
    for host, own in by_host.items():
        for overlap in _joined(own):
            first = min(overlap.intervals, key=lambda interval: (interval.since, keys.rank(interval.series.key)))
            way = () if first.found.kind == "split" else first.found.actual
            alike[first.series, way, members[host].config.imported].append(overlap)
    return [
        DriftGroup(_incident(one, members, topic), one.intervals) for found in alike.values() for one in _joined(found)
    ]


def _joined(overlaps: list[_Overlap]) -> list[_Overlap]:
    joined: list[_Overlap] = []
    for overlap in sorted(overlaps, key=lambda one: one.since):
        if joined and overlap.since <= joined[-1].until:
            joined[-1].intervals.extend(overlap.intervals)
            joined[-1] = joined[-1]._replace(until=max(joined[-1].until, overlap.until))
        else:
            joined.append(overlap._replace(intervals=list(overlap.intervals)))
    return joined


def _incident(overlap: _Overlap, members: Mapping[str, ComparedHost], topic: str) -> Incident:
    """An open one is described by what is still wrong."""
    intervals = sorted(
        overlap.intervals, key=lambda interval: (keys.rank(interval.series.key), interval.since, interval.host)
    )
    present = [interval for interval in intervals if interval.until == FOREVER] or intervals
    lead, several = present[0], len({interval.host for interval in intervals}) > 1
    summary, fix = _words(lead, members[lead.host])
    if (count := len({interval.host for interval in present})) > 1 and lead.found.kind != "split":
        summary = f"{count:,} hosts: {summary}"
    return Incident(
        host=FLEET if several else lead.host,
        cause=CONFIG_DRIFT.id,
        severity=CONFIG_DRIFT.severity,
        owner=CONFIG_DRIFT.owner,
        confidence=Confidence.LIKELY if lead.found.kind in ("peers", "split") else Confidence.CONFIRMED,
        opened=overlap.since,
        closed=None if overlap.until == FOREVER else overlap.until,
        impacts=list(_impacts(intervals, members, several)),
        summary=summary,
        evidence=_evidence(present),
        fix=fix,
        imported=members[lead.host].config.imported,
        topic=topic,
    )


def _words(interval: DriftInterval, member: ComparedHost) -> tuple[str, str]:
    key = interval.series.key
    if interval.found.kind == "pending" and (change := pending.find(member, key, interval.until - 1)):
        return change.summary, change.fix
    odd, known = _odd_gpus(interval, member)
    share = f" on {len(odd)} of {known} GPUs" if odd else ""
    return wording.summary(key, interval.found, share), wording.fix(key, interval.found)


def _odd_gpus(interval: DriftInterval, member: ComparedHost) -> tuple[list[str], int]:
    """Named only where they are not all of the host's; and how many report the key."""
    if not interval.series.key.startswith("gpu."):
        return [], 0
    settings = member.settings(interval.series, interval.until - 1)
    odd = [one.id for one, setting in settings.items() if one != THE_HOST and setting.value in interval.found.actual]
    return odd if len(odd) < len(settings) else [], len(settings)


def _impacts(intervals: list[DriftInterval], members: Mapping[str, ComparedHost], several: bool) -> Iterator[Impact]:
    by_host = defaultdict(list)
    for interval in intervals:
        by_host[interval.host].append(interval)
    for host, own in sorted(by_host.items(), key=lambda pair: (min(interval.since for interval in pair[1]), pair[0])):
        since, until = min(interval.since for interval in own), max(interval.until for interval in own)
        odd, _ = _odd_gpus(max(own, key=lambda interval: interval.until), members[host])
        places: list[tuple[str | None, str | None]] = [
            (gpu.id, gpu.pci) for gpu in members[host].config.gpus if gpu.id in odd
        ]
        for gpu, address in places or [(None, None)]:
            yield Impact(gpu, address, since, None if until == FOREVER else until, False, host if several else None)


def _evidence(intervals: list[DriftInterval]) -> list[str]:
    hosts = defaultdict(list)
    for interval in intervals:
        hosts[interval.series.key, interval.found].append(interval.host)
    lines = []
    for (key, found), names in list(hosts.items())[:MAX_EVIDENCE_LINES]:
        expected = "" if found.expected is None else f", expected {found.expected}"
        lines.append(f"{hostlists.fold(names)}: {key} is {', '.join(found.actual)}{expected}")
    return lines
