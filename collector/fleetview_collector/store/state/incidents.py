"""Keeps incidents: each detector's fresh findings are matched against its stored ones, so that ids stay."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.incidents import FLEET, Incident
from fleetview_collector.store.db.database import OF_HOSTS, horizons_of, replace_rows, scalar
from fleetview_collector.store.db.schema import PARENTS
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_core.catalog.causes import HOST_SILENT
from fleetview_core.model.facts import stable_id
from fleetview_core.util.times import FOREVER, Micros

# The detectors whose incidents others read. These names are stored.
HOST_DIAGNOSIS, OUTAGES = "host", "drops"

_DECODER = msgspec.json.Decoder(Incident)


@dataclass(frozen=True)
class StoredIncident:
    id: str
    incident: Incident
    retracted: bool = False

    @property
    def state(self) -> str:
        return "retracted" if self.retracted else "open" if self.incident.closed is None else "closed"


def as_resolved(stored: StoredIncident, audit_log: AuditLog) -> StoredIncident:
    """Evidence from after the operator's word opens it again."""
    said, incident = audit_log.resolution(stored.id), stored.incident
    if said and (said.detail.outright or incident.imported or (incident.last_evidence or FOREVER) <= said.ts):
        return StoredIncident(stored.id, incident.ended(said.ts), stored.retracted)
    return stored


def is_final(before: StoredIncident | None, after: StoredIncident, floor: Micros) -> bool:
    """Whether this change must not be made, because evidence from before the floor may have expired."""

    def ended(one: StoredIncident) -> Micros:
        return one.incident.closed or FOREVER

    if after.incident.imported:
        return False
    if after.retracted:
        return after.incident.opened < floor and ended(after) != FOREVER
    return ended(after) < floor and (before is None or before.retracted or ended(before) < floor)


def save(cursor: Cursor, detector: str, changed: list[StoredIncident], position: Micros) -> None:
    replace_rows(cursor, "incident", "id", [_row(one, detector) | {"revision": position} for one in changed])


def all_open(cursor: Cursor) -> list[StoredIncident]:
    return select(cursor, "WHERE state = 'open'")


def by_ids(cursor: Cursor, ids: Iterable[str]) -> list[StoredIncident]:
    return select(cursor, "WHERE id IN (SELECT unnest(?::VARCHAR[]))", [list(ids)])


def by_id_prefix(cursor: Cursor, start: str) -> list[StoredIncident]:
    """At most two."""
    return select(cursor, "WHERE starts_with(id, ?) AND state != 'retracted' LIMIT 2", [start])


def on_hosts(cursor: Cursor, hosts: list[str]) -> list[StoredIncident]:
    """Oldest first."""
    return select(
        cursor, "WHERE state != 'retracted' AND list_has_any(hosts, ?::VARCHAR[]) ORDER BY opened, id", [hosts]
    )


def detectors_of(cursor: Cursor, ids: list[str]) -> dict[str, list[str]]:
    """By detector: which of these incidents it keeps."""
    return dict(
        cursor.execute("SELECT job, list(id) FROM incident WHERE list_contains(?, id) GROUP BY job", [ids]).fetchall()
    )


def parents_of(cursor: Cursor, ids: list[str]) -> dict[str, StoredIncident]:
    """By child. Unlike `grouping.parents`, it knows closed incidents too."""
    links = cursor.execute(f"FROM ({PARENTS}) WHERE child IN (SELECT unnest(?::VARCHAR[]))", [ids]).fetchall()
    parents = {one.id: one for one in by_ids(cursor, {parent for _, parent in links})} if links else {}
    return {child: parents[parent] for child, parent in links}


def periods_by_host(cursor: Cursor, causes: list[str]) -> dict[str, list[tuple[str, Micros, Micros]]]:
    """The cause, start and end of each incident with one of these causes."""
    cursor.execute(
        f"""SELECT host, list((cause, opened, coalesce(closed, {FOREVER})) ORDER BY opened) FROM incident
        WHERE state != 'retracted' AND list_contains($causes, cause) GROUP BY host""",
        {"causes": causes},
    )
    return dict(cursor.fetchall())


def earliest_by_host(cursor: Cursor) -> dict[str, Micros]:
    return dict(cursor.execute("SELECT host, min(opened) FROM incident WHERE host != '' GROUP BY host").fetchall())


def select(cursor: Cursor, clauses: str, parameters: object = None) -> list[StoredIncident]:
    rows = cursor.execute(f"SELECT id, episode, state FROM incident {clauses}", parameters).fetchall()
    return [decoded(*row) for row in rows]


def decoded(incident_id: str, incident: str, state: str) -> StoredIncident:
    return StoredIncident(incident_id, _DECODER.decode(incident), state == "retracted")


def of_detector(
    cursor: Cursor, detector: str, hosts: list[str] | None = None, since: Micros = 0, until: Micros = FOREVER
) -> list[StoredIncident]:
    """Those not closed before `since`, oldest first, with the retracted ones so that their ids can come back."""
    return select(
        cursor,
        f"""WHERE job = $job AND coalesce(closed, {FOREVER}) >= $since AND opened <= $until AND {OF_HOSTS}
        ORDER BY opened, id""",
        {"job": detector, "hosts": hosts, "since": since, "until": until},
    )


def found_by(
    cursor: Cursor,
    detector: str,
    since: Micros,
    hosts: list[str] | None = None,
    until: Micros = FOREVER,
) -> dict[str, Incident]:
    """By id: those in live data that stand, and had not closed before `since`."""
    stored = of_detector(cursor, detector, hosts, since, until)
    return {one.id: one.incident for one in stored if not (one.retracted or one.incident.imported)}


def with_losses(cursor: Cursor, since: Micros, until: Micros) -> dict[str, Incident]:
    """By id: the hosts' own incidents in that time which may have cost GPUs. Most do not, and are not decoded."""
    found = select(
        cursor,
        f"""WHERE job = '{HOST_DIAGNOSIS}' AND state != 'retracted' AND NOT imported
        AND coalesce(closed, {FOREVER}) >= {since:d} AND opened <= {until:d}
        AND (cause = '{HOST_SILENT.id}' OR contains(episode, '"critical":true')) ORDER BY opened, id""",
    )
    return {one.id: one.incident for one in found}


def ends_since(cursor: Cursor, detector: str, since: Micros, by_host: Mapping[str, Micros]) -> list[Micros]:
    """The ends of its incidents that lasted until `since`, or until the time that is given for one of their hosts."""
    if not by_host and since == FOREVER:
        return []
    cursor.execute(
        f"""SELECT coalesce(closed, {FOREVER}) AS ended, hosts FROM incident
        WHERE job = ? AND state != 'retracted' AND ended >= {min([since, *by_host.values()]):d}""",
        [detector],
    )
    return [
        end
        for end, hosts in cursor.fetchall()
        if since <= min(end, FOREVER - 1) or any(end >= by_host[name] for name in by_host.keys() & hosts)
    ]


def weeks_with_any(cursor: Cursor, since: Micros, until: Micros, week: Micros) -> list[Micros]:
    """The start of each week in that time in which a live incident was open, and of the week after."""
    cursor.execute(
        f"""SELECT DISTINCT {week:d} * unnest(generate_series(first, last)) FROM (
            SELECT DISTINCT greatest(opened, {since:d}) // {week:d} AS first,
                least(coalesce(closed, {FOREVER}) + {week:d}, {until:d}) // {week:d} AS last
            FROM incident WHERE NOT imported AND first <= last
        )"""
    )
    return [start for (start,) in cursor.fetchall()]


def changed_from(old: StoredIncident | None, new: StoredIncident) -> Micros:
    """From when it took another course than was known: FOREVER if only its words have changed."""
    before, after = (old or new).incident, new.incident
    if (
        old is None
        or new.retracted
        or (before.cause, before.opened, before.codes) != (after.cause, after.opened, after.codes)
    ):
        return min(before.opened, after.opened)
    differing = set(before.impacts) ^ set(after.impacts)
    starts = Counter(msgspec.structs.replace(hit, until=None) for hit in differing)
    # One that both have, with another end, differs from that end on.
    times = (hit.until if starts[msgspec.structs.replace(hit, until=None)] == 2 else hit.since for hit in differing)
    return min(filter(None, (*times, after.closed)), default=FOREVER)


def in_outages(cursor: Cursor, since: Micros) -> set[str]:
    """The ids of the incidents that are part of a correlated outage."""
    return {child for outage in found_by(cursor, OUTAGES, since).values() for child in outage.children}


def from_horizons(cursor: Cursor, detector: str, horizons: dict[str, Micros]) -> list[StoredIncident]:
    """By host: those opened from its horizon on, and all imported ones."""
    joined, parameters = horizons_of("host", horizons)
    of_hosts, parameters = f"JOIN {joined} USING (host) WHERE job = $job", parameters | {"job": detector}
    # With an OR in one query, DuckDB would unpack every incident's text.
    recent = f"NOT imported AND opened >= {min(horizons.values(), default=0):d} AND opened >= horizon"
    found = (one for which in (recent, "imported") for one in select(cursor, f"{of_hosts} AND {which}", parameters))
    return sorted(found, key=lambda one: (one.incident.opened, one.id))


def reconcile(stored: Iterable[StoredIncident], found: Iterable[Incident]) -> list[StoredIncident]:
    """Gives what was found the ids of the stored incidents that it continues. The rest of those are retracted."""
    by_host: defaultdict[str, tuple[list[StoredIncident], list[Incident]]] = defaultdict(lambda: ([], []))
    for one in stored:
        by_host[one.incident.host][0].append(one)
    for incident in found:
        by_host[incident.host][1].append(incident)
    return [one for old, new in by_host.values() for one in _reconcile_host(old, new)]


def _reconcile_host(stored: list[StoredIncident], found: list[Incident]) -> list[StoredIncident]:
    unclaimed = {one.id: one for one in stored}
    by_start = {_start(one.incident): one for one in sorted(stored, key=lambda one: not one.retracted)}
    exact = [unclaimed.pop(match.id, None) if (match := by_start.get(_start(one))) else None for one in found]
    taken, current = {one.id for one in stored}, []
    for incident, match in zip(found, exact, strict=True):
        overlapping = (one for one in unclaimed.values() if not one.retracted and _continues(one.incident, incident))
        if match := match or next(overlapping, None):
            unclaimed.pop(match.id, None)
        current.append(StoredIncident(match.id if match else _new_id(incident, taken), incident))
    return current + [StoredIncident(one.id, one.incident, retracted=True) for one in unclaimed.values()]


def _row(stored: StoredIncident, detector: str) -> dict[str, object]:
    incident = stored.incident
    return (
        {"id": stored.id, "job": detector, "host": incident.host, "hosts": incident.hosts, "cause": incident.cause}
        | {"severity": incident.severity, "state": stored.state, "opened": incident.opened, "closed": incident.closed}
        | {"imported": incident.imported, "children": incident.children}
        | {"episode": msgspec.json.encode(incident).decode()}
    )


def _start(incident: Incident) -> tuple[object, ...]:
    first = incident.impacts[0]
    return incident.cause, incident.topic, incident.imported, incident.opened, first.host, first.gpu


def _continues(old: Incident, new: Incident) -> bool:
    if (old.cause, old.topic, old.imported) != (new.cause, new.topic, new.imported):
        return False
    if old.opened > (new.closed or FOREVER) or new.opened > (old.closed or FOREVER):
        return False
    if new.host == FLEET:
        return not set(old.hosts).isdisjoint(new.hosts)
    return any(
        None in (before.gpu, after.gpu) or before.gpu == after.gpu or (before.pci and before.pci == after.pci)
        for before in old.impacts
        for after in new.impacts
    )


def _new_id(incident: Incident, taken: set[str]) -> str:
    candidates = (stable_id(incident.host, *_start(incident), attempt)[:12] for attempt in range(len(taken) + 1))
    fresh = next(candidate for candidate in candidates if candidate not in taken)
    taken.add(fresh)
    return fresh


class ReplayWindow(NamedTuple):
    """A detector replaces `stored` with all that it finds to have lasted until `since`, which began from `start` on."""

    since: Micros
    start: Micros
    stored: list[StoredIncident]


def replay_window(cursor: Cursor, detector: str, changed_from: Micros, hosts: list[str] | None = None) -> ReplayWindow:
    """An open incident may turn out to have ended before the change."""
    earliest = f"SELECT min(opened) FROM incident WHERE job = $job AND state = 'open' AND {OF_HOSTS}"
    since = min(changed_from, scalar(cursor, earliest, {"job": detector, "hosts": hosts}) or FOREVER)
    stored = of_detector(cursor, detector, hosts, since)
    return ReplayWindow(since, min([since, *(one.incident.opened for one in stored if not one.retracted)]), stored)


def past_window(cursor: Cursor, detector: str, since: Micros, until: Micros) -> tuple[Micros, list[StoredIncident]]:
    """When the first began of those that closed in that time, and all that were open in it."""
    stored = of_detector(cursor, detector, None, since, until)
    closed = (one.incident for one in stored if not one.retracted and (one.incident.closed or FOREVER) < until)
    return min([since, *(one.opened for one in closed)]), stored


def open_at(cursor: Cursor, at: Micros) -> list[StoredIncident]:
    found = select(
        cursor, f"WHERE state != 'retracted' AND opened <= $at AND coalesce(closed, {FOREVER}) > $at", {"at": at}
    )
    return [StoredIncident(one.id, one.incident.as_of(at)) for one in found]
