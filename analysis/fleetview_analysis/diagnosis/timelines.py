"""An incident's course, step by step."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from fleetview_analysis.model.incidents import Incident
from fleetview_core import schemas
from fleetview_core.util import hostlists
from fleetview_core.util.text import counted
from fleetview_core.util.times import MINUTE, Micros, to_iso

MOST_STEPS = 40

_DONE = {"ack": "Acknowledged", "silence": "Silenced", "resolve": "Resolved", "forget": "Forgotten"}


def of(
    incident: Incident,
    changes: list[schemas.Change],
    actions: list[schemas.OperatorAction],
    name_of: Callable[[str], str],
) -> list[schemas.TimelineEntry]:
    """Oldest first. `name_of` gives a GPU's name from its id."""
    steps = [schemas.TimelineEntry(ts=change["ts"], kind="change", summary=change["summary"]) for change in changes]
    steps.append(schemas.TimelineEntry(ts=to_iso(incident.opened), kind="opened", summary="Opened"))
    steps += list(_comings_and_goings(incident, name_of))[:MOST_STEPS]
    for action in actions:
        done = "Put in maintenance" if action["maintenance"] else _DONE[action["kind"]]
        said = f"{done} by {action['by']}" + (f": {action['comment']}" if action["comment"] else "")
        steps.append(schemas.TimelineEntry(ts=action["ts"], kind=action["kind"], summary=said))
    if incident.closed is not None:
        steps.append(schemas.TimelineEntry(ts=to_iso(incident.closed), kind="closed", summary="Closed"))
    return sorted(steps, key=lambda step: step["ts"])


def _comings_and_goings(incident: Incident, name_of: Callable[[str], str]) -> Iterator[schemas.TimelineEntry]:
    """What happens within one minute is one step."""
    moves: defaultdict[tuple[int, str], dict[str, Micros]] = defaultdict(dict)
    for hit in incident.impacts:
        who = hit.host or (name_of(hit.gpu) if hit.gpu else hit.subject.name)
        if hit.since > incident.opened + MINUTE or (hit.host and len(incident.hosts) > 1):
            moves[hit.since // MINUTE, "hit"][who] = hit.since
        if hit.until and hit.until != incident.closed:
            moves[hit.until // MINUTE, "recovered"][who] = hit.until
    for (_, kind), when in sorted(moves.items()):
        who = counted(len(when), "GPU") if len(when) > 1 else next(iter(when))
        who = who if incident.host else hostlists.abridged(when, 60)
        yield schemas.TimelineEntry(ts=to_iso(min(when.values())), kind=kind, summary=f"{who} {kind}")
