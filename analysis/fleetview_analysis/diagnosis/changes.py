"""What changed on an incident's hosts just before it."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from fleetview_analysis.model.configuration import HostConfig
from fleetview_analysis.model.incidents import Incident
from fleetview_core import schemas
from fleetview_core.catalog.events import EventKind
from fleetview_core.util.times import HOUR, MINUTE, Micros, spelled_duration, to_iso

JUST_BEFORE = 6 * HOUR
# Configuration is read once a minute, so a change can be stamped after what it caused.
READ_LATE = MINUTE
# What follows a boot this closely is part of it.
BOOTING = 2 * MINUTE
MOST_CHANGES = 12

_HAPPENINGS = {
    EventKind.BOOT: "Rebooted",
    EventKind.DRIVER_LOAD: "The driver was loaded",
    EventKind.SYSTEMD_RELOAD: "systemd reloaded",
}


class Milestone(NamedTuple):
    at: Micros
    kind: EventKind


class _What(NamedTuple):
    kind: str
    key: str | None = None
    before: str | None = None
    after: str | None = None


def onsets(incident: Incident) -> dict[str, Micros]:
    """When it began on each of its hosts."""
    if incident.host:
        return {incident.host: incident.opened}
    return {impact.host or "": impact.since for impact in sorted(incident.impacts, key=lambda hit: -hit.since)}


def before(
    began: Mapping[str, Micros],
    configs: Mapping[str, HostConfig],
    milestones: Mapping[str, list[Milestone]],
    exact: bool = True,
) -> list[schemas.Change]:
    """Like changes on several hosts are one. Those on the most hosts come first, then the latest.

    Unless `exact`, a milestone's time is only the latest that it can have had, as in a saved dmesg.
    """
    found: defaultdict[_What, dict[str, Micros]] = defaultdict(dict)
    for host, onset in began.items():
        for change in configs[host].changes(onset - JUST_BEFORE, onset + READ_LATE) if host in configs else ():
            is_symptom = change.key == "gpu.count" or (change.key, change.after) == ("driver.version", "none")
            if not (is_symptom and change.at >= onset):
                found[_What("config", change.key, change.before, change.after)][host] = change.at
        booted = 0
        for at, kind in milestones.get(host, ()):
            booted = at if kind == EventKind.BOOT else booted
            part_of_boot = kind != EventKind.BOOT and at - booted <= BOOTING
            if onset - JUST_BEFORE <= at <= onset and not part_of_boot:
                found[_What(str(kind))][host] = at
    ranked = sorted(found.items(), key=lambda item: (-len(item[1]), -min(item[1].values()), item[0].key or ""))
    return [_view(what, when, began, exact or bool(what.key)) for what, when in ranked[:MOST_CHANGES]]


def lead_time(delays: list[Micros], exact: bool = True) -> str:
    """The median, as words that follow a change."""
    delay = sorted(delays)[len(delays) // 2]
    return f"{'' if exact else 'at least '}{spelled_duration(delay)} earlier" if delay > 0 else "as it began"


def _view(what: _What, when: dict[str, Micros], began: Mapping[str, Micros], exact: bool) -> schemas.Change:
    said = f"{what.key} went from {what.before} to {what.after}" if what.key else _HAPPENINGS[EventKind(what.kind)]
    where = f" on {len(when):,} of {len(began):,} hosts" if len(began) > 1 else ""
    return schemas.Change(
        ts=to_iso(min(when.values())),
        hosts=sorted(when),
        kind=what.kind,
        key=what.key,
        before=what.before,
        after=what.after,
        summary=f"{said}{where}, {lead_time([began[host] - at for host, at in when.items()], exact)}",
    )
