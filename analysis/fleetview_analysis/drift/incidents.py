"""Gathers spells into incidents: one for each cause, however many keys and hosts it touches."""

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
    episode: Incident
    spells: list[DriftInterval]


class _Stretch(NamedTuple):
    since: Micros
    until: Micros
    spells: list[DriftInterval]


def cases(spells: Iterable[DriftInterval], members: Mapping[str, ComparedHost], topic: str) -> list[DriftGroup]:
    """A host's spells that touch are one. Hosts that went out of line in the same way, and overlap, are one too."""
    by_host, alike = defaultdict(list), defaultdict(list)
    for spell in spells:
        by_host[spell.host].append(_Stretch(spell.since, spell.until, [spell]))
    for host, own in by_host.items():
        for stretch in _joined(own):
            first = min(stretch.spells, key=lambda spell: (spell.since, keys.rank(spell.track.key)))
            way = () if first.found.kind == "split" else first.found.actual
            alike[first.track, way, members[host].config.imported].append(stretch)
    return [DriftGroup(_episode(one, members, topic), one.spells) for found in alike.values() for one in _joined(found)]


def _joined(stretches: list[_Stretch]) -> list[_Stretch]:
    joined: list[_Stretch] = []
    for stretch in sorted(stretches, key=lambda one: one.since):
        if joined and stretch.since <= joined[-1].until:
            joined[-1].spells.extend(stretch.spells)
            joined[-1] = joined[-1]._replace(until=max(joined[-1].until, stretch.until))
        else:
            joined.append(stretch._replace(spells=list(stretch.spells)))
    return joined


def _episode(stretch: _Stretch, members: Mapping[str, ComparedHost], topic: str) -> Incident:
    """An open one is described by what is still wrong."""
    spells = sorted(stretch.spells, key=lambda spell: (keys.rank(spell.track.key), spell.since, spell.host))
    present = [spell for spell in spells if spell.until == FOREVER] or spells
    lead, several = present[0], len({spell.host for spell in spells}) > 1
    summary, fix = _words(lead, members[lead.host])
    if (count := len({spell.host for spell in present})) > 1 and lead.found.kind != "split":
        summary = f"{count:,} hosts: {summary}"
    return Incident(
        host=FLEET if several else lead.host,
        cause=CONFIG_DRIFT.id,
        severity=CONFIG_DRIFT.severity,
        owner=CONFIG_DRIFT.owner,
        confidence=Confidence.LIKELY if lead.found.kind in ("peers", "split") else Confidence.CONFIRMED,
        opened=stretch.since,
        closed=None if stretch.until == FOREVER else stretch.until,
        impacts=list(_impacts(spells, members, several)),
        summary=summary,
        evidence=_evidence(present),
        fix=fix,
        imported=members[lead.host].config.imported,
        topic=topic,
    )


def _words(spell: DriftInterval, member: ComparedHost) -> tuple[str, str]:
    key = spell.track.key
    if spell.found.kind == "pending" and (omen := pending.omen(member, key, spell.until - 1)):
        return omen.summary, omen.fix
    odd, known = _odd_gpus(spell, member)
    share = f" on {len(odd)} of {known} GPUs" if odd else ""
    return wording.summary(key, spell.found, share), wording.fix(key, spell.found)


def _odd_gpus(spell: DriftInterval, member: ComparedHost) -> tuple[list[str], int]:
    """Named only where they are not all of the host's; and how many report the key."""
    if not spell.track.key.startswith("gpu."):
        return [], 0
    settings = member.settings(spell.track, spell.until - 1)
    odd = [one.id for one, setting in settings.items() if one != THE_HOST and setting.value in spell.found.actual]
    return odd if len(odd) < len(settings) else [], len(settings)


def _impacts(spells: list[DriftInterval], members: Mapping[str, ComparedHost], several: bool) -> Iterator[Impact]:
    by_host = defaultdict(list)
    for spell in spells:
        by_host[spell.host].append(spell)
    for host, own in sorted(by_host.items(), key=lambda pair: (min(spell.since for spell in pair[1]), pair[0])):
        since, until = min(spell.since for spell in own), max(spell.until for spell in own)
        odd, _ = _odd_gpus(max(own, key=lambda spell: spell.until), members[host])
        places: list[tuple[str | None, str | None]] = [
            (gpu.id, gpu.pci) for gpu in members[host].config.gpus if gpu.id in odd
        ]
        for gpu, address in places or [(None, None)]:
            yield Impact(gpu, address, since, None if until == FOREVER else until, False, host if several else None)


def _evidence(spells: list[DriftInterval]) -> list[str]:
    hosts = defaultdict(list)
    for spell in spells:
        hosts[spell.track.key, spell.found].append(spell.host)
    lines = []
    for (key, found), names in list(hosts.items())[:MAX_EVIDENCE_LINES]:
        expected = "" if found.expected is None else f", expected {found.expected}"
        lines.append(f"{hostlists.fold(names)}: {key} is {', '.join(found.actual)}{expected}")
    return lines
