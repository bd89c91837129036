"""The open incidents as `status` tells them: one line for each cause, with a parent in place of its children."""

from collections import defaultdict

from fleetview_analysis.diagnosis import grouping
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_core import schemas
from fleetview_core.catalog.causes import CAUSES, Severity
from fleetview_core.util.times import Micros, to_iso

MOST_IDS = 100

_VARIES = "It differs by host: see `fleetview incidents --cause {}`."


def worst_first(stored: StoredIncident) -> tuple[int, bool, bool, Micros]:
    return grouping.worst_first(stored.incident)


def of(
    incidents: list[StoredIncident], audit_log: AuditLog, hosts: set[str], cause: str | None, at: Micros
) -> list[schemas.Problem]:
    """Worst first, and the silenced ones last."""
    ordered = sorted(incidents, key=worst_first)
    by_id = {one.id: one.incident for one in incidents}
    inhibitors, summarised = grouping.inhibitors(by_id), grouping.summarised(by_id)
    groups: defaultdict[tuple[object, ...], list[StoredIncident]] = defaultdict(list)
    for stored in ordered:
        incident = stored.incident
        wanted = (
            incident.cause == cause if cause else stored.id not in summarised and incident.severity != Severity.INFO
        )
        if wanted and not incident.imported and not hosts.isdisjoint(incident.present_hosts):
            silenced = audit_log.silence_of(incident, at) is not None
            groups[silenced, incident.cause, incident.severity, len(incident.present_hosts) > 1 and stored.id].append(
                stored
            )

    def is_acknowledged(one: StoredIncident) -> bool:
        ids = (one.id, inhibitors.get(one.id))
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
        summary=_shared([one.summary for one in found], [one.general_summary for one in found])
        or CAUSES[first.cause].title,
        remedy=max((incident.remedy for incident in found), key=lambda remedy: remedy.rank).value,
        fix=_shared([one.fix for one in found], [one.general_fix for one in found]) or _VARIES.format(first.cause),
    )


def _shared(texts: list[str], general: list[str]) -> str | None:
    """What they all say, if need be without the GPUs that each names."""
    return next((some[0] for some in (texts, general) if len(set(some)) == 1), None)
