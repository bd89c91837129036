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


def worst_first(incident: StoredIncident) -> tuple[int, bool, bool, Micros]:
    episode = incident.episode
    return -episode.severity.rank, episode.owner == Owner.APPLICATION, episode.host != FLEET, -episode.opened


def parents_of(incidents: list[StoredIncident]) -> dict[str, StoredIncident]:
    """By child: its worst parent."""
    parents = sorted((one for one in incidents if one.episode.children), key=worst_first, reverse=True)
    return {child: parent for parent in parents for child in parent.episode.children}


def is_spoken_for(incident: StoredIncident, parents: dict[str, StoredIncident]) -> bool:
    """A child with another cause than its parent's has another fix, and counts by itself."""
    return incident.id in parents and parents[incident.id].episode.common_cause == incident.episode.cause


def of(
    incidents: list[StoredIncident], logbook: AuditLog, hosts: set[str], cause: str | None, at: Micros
) -> list[schemas.Problem]:
    """Worst first, and the silenced ones last."""
    ordered = sorted(incidents, key=worst_first)
    parents = parents_of(incidents)
    groups: defaultdict[tuple[object, ...], list[StoredIncident]] = defaultdict(list)
    for incident in ordered:
        episode, spoken_for = incident.episode, is_spoken_for(incident, parents)
        wanted = episode.cause == cause if cause else not spoken_for and episode.severity != Severity.INFO
        if wanted and not episode.imported and not hosts.isdisjoint(episode.present_hosts):
            silenced = logbook.silence_of(episode, at) is not None
            groups[silenced, episode.cause, episode.severity, len(episode.present_hosts) > 1 and incident.id].append(
                incident
            )

    def is_acknowledged(one: StoredIncident) -> bool:
        ids = (one.id, parents[one.id].id) if one.id in parents else (one.id,)
        return logbook.acknowledgement(ids, one.episode, at) is not None

    found = [_problem(group, all(map(is_acknowledged, group)), bool(key[0])) for key, group in groups.items()]
    return sorted(found, key=lambda problem: problem["silenced"])


def _problem(incidents: list[StoredIncident], acknowledged: bool, silenced: bool) -> schemas.Problem:
    episodes = [incident.episode for incident in incidents]
    first = episodes[0]
    gpus = {(hit.host or episode.host, hit.gpu) for episode in episodes for hit in episode.present_impacts if hit.gpu}
    return schemas.Problem(
        cause=first.cause,
        severity=first.severity.value,
        owner=first.owner.value,
        incidents=len(episodes),
        ids=[incident.id for incident in incidents[:MOST_IDS]],
        acknowledged=acknowledged,
        silenced=silenced,
        hosts=sorted({host for episode in episodes for host in episode.present_hosts}),
        gpus=len(gpus),
        since=to_iso(min(episode.opened for episode in episodes)),
        summary=_shared([episode.summary for episode in episodes], _WHICH_GPUS) or CAUSES[first.cause].title,
        remedy=max((episode.remedy for episode in episodes), key=lambda remedy: remedy.rank).value,
        fix=_shared([episode.fix for episode in episodes], _GPU_OPTION, " -i GPU") or _VARIES.format(first.cause),
    )


def _shared(texts: list[str], particular: re.Pattern[str], general: str = "") -> str | None:
    """What they all say, if need be without the GPUs that each names."""
    if len(set(texts)) == 1:
        return texts[0]
    text, *others = {particular.sub(general, text) for text in texts}
    return None if others else text[:1].upper() + text[1:]
