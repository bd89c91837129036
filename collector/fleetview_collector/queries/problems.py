"""The open incidents as `status` tells them: one line for each cause, with a parent in place of its children."""

import re
from collections import defaultdict

from fleetview_analysis.model.incidents import FLEET
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_core import schemas
from fleetview_core.catalog.causes import CAUSES, Owner, Severity
from fleetview_core.util.times import Micros, to_iso

MOST_IDS = 100

_VARIES = "It differs by host: see `fleetview incidents --cause {}`."
_WHICH_GPUS = re.compile(r"^(\d+ )?GPUs?\b.*?: ")
_GPU_OPTION = re.compile(r" -i [^ `]+")


def worst_first(stored: StoredIncident) -> tuple[int, bool, bool, Micros]:
    incident = stored.incident
    return -incident.severity.rank, incident.owner == Owner.APPLICATION, incident.host != FLEET, -incident.opened


def parents_of(incidents: list[StoredIncident]) -> dict[str, StoredIncident]:
    """By child: its worst parent."""
    parents = sorted((one for one in incidents if one.incident.children), key=worst_first, reverse=True)
    return {child: parent for parent in parents for child in parent.incident.children}


def is_spoken_for(incident: StoredIncident, parents: dict[str, StoredIncident]) -> bool:
    """A child with another cause than its parent's has another fix, and counts by itself."""
    return incident.id in parents and parents[incident.id].incident.common_cause == incident.incident.cause


def of(
    incidents: list[StoredIncident], audit_log: AuditLog, hosts: set[str], cause: str | None, at: Micros
) -> list[schemas.Problem]:
    """Worst first, and the silenced ones last."""
    ordered = sorted(incidents, key=worst_first)
    parents = parents_of(incidents)
    groups: defaultdict[tuple[object, ...], list[StoredIncident]] = defaultdict(list)
    for stored in ordered:
        incident, spoken_for = stored.incident, is_spoken_for(stored, parents)
        wanted = incident.cause == cause if cause else not spoken_for and incident.severity != Severity.INFO
        if wanted and not incident.imported and not hosts.isdisjoint(incident.present_hosts):
            silenced = audit_log.silence_of(incident, at) is not None
            groups[silenced, incident.cause, incident.severity, len(incident.present_hosts) > 1 and stored.id].append(
                stored
            )

    def is_acknowledged(one: StoredIncident) -> bool:
        ids = (one.id, parents[one.id].id) if one.id in parents else (one.id,)
        return audit_log.acknowledgement(ids, one.incident, at) is not None

    found = [_problem(group, all(map(is_acknowledged, group)), bool(key[0])) for key, group in groups.items()]
    return sorted(found, key=lambda problem: problem["silenced"])


def _problem(incidents: list[StoredIncident], acknowledged: bool, silenced: bool) -> schemas.Problem:
    found = [stored.incident for stored in incidents]
    first = found[0]
    gpus = {(hit.host or incident.host, hit.gpu) for incident in found for hit in incident.present_impacts if hit.gpu}
    return schemas.Problem(
        cause=first.cause,
        severity=first.severity.value,
        owner=first.owner.value,
        incidents=len(found),
        ids=[stored.id for stored in incidents[:MOST_IDS]],
        acknowledged=acknowledged,
        silenced=silenced,
        hosts=sorted({host for incident in found for host in incident.present_hosts}),
        gpus=len(gpus),
        since=to_iso(min(incident.opened for incident in found)),
        summary=_shared([incident.summary for incident in found], _WHICH_GPUS) or CAUSES[first.cause].title,
        remedy=max((incident.remedy for incident in found), key=lambda remedy: remedy.rank).value,
        fix=_shared([incident.fix for incident in found], _GPU_OPTION, " -i GPU") or _VARIES.format(first.cause),
    )


def _shared(texts: list[str], particular: re.Pattern[str], general: str = "") -> str | None:
    """What they all say, if need be without the GPUs that each names."""
    if len(set(texts)) == 1:
        return texts[0]
    text, *others = {particular.sub(general, text) for text in texts}
    return None if others else text[:1].upper() + text[1:]
