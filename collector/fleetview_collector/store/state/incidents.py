"""Keeps incidents: each job's fresh findings are matched against its stored ones, so that ids stay."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.incidents import FLEET, Incident
from fleetview_collector.store.db.database import OF_HOSTS, horizons_of, replace_rows, scalar, transaction
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_core.model.facts import stable_id
from fleetview_core.util.times import FOREVER, Micros

_DECODER = msgspec.json.Decoder(Incident)


@dataclass(frozen=True)
class StoredIncident:
    id: str
    incident: Incident
    retracted: bool = False

    @property
    def state(self) -> str:
        return "retracted" if self.retracted else "open" if self.incident.closed is None else "closed"


class IncidentStore:
    """Each job writes only its own incidents. Any thread may read the open ones, which are also kept in memory."""

    def __init__(self, cursor: Cursor, audit_log: AuditLog) -> None:
        self._lock, self._logbook = threading.RLock(), audit_log
        # By host (or FLEET), then id. The inner ones are replaced, never changed.
        self._open: dict[str, dict[str, StoredIncident]] = {}
        # Rises with every write, and is stored with each incident that the write changed.
        self.revision: int = scalar(cursor, "SELECT max(revision) FROM incident") or 0
        self._remember(select(cursor, "WHERE state = 'open'"))

    def open_on(self, host: str) -> list[StoredIncident]:
        return list(self._open.get(host, {}).values())

    def all_open(self) -> list[StoredIncident]:
        return [incident for found in list(self._open.values()) for incident in found.values()]

    def update(
        self, cursor: Cursor, job: str, stored: Iterable[StoredIncident], found: Iterable[Incident]
    ) -> list[StoredIncident]:
        """`episodes` replace `stored`, of which any that none continues is retracted. Returns them all."""
        by_host: defaultdict[str, tuple[list[StoredIncident], list[Incident]]] = defaultdict(lambda: ([], []))
        for incident in stored:
            by_host[incident.incident.host][0].append(incident)
        for episode in found:
            by_host[episode.host][1].append(episode)
        before = {incident.id: incident for old, _ in by_host.values() for incident in old}
        matched = [incident for old, new in by_host.values() for incident in reconcile(old, new)]
        with self._lock:
            current = list(map(self._as_resolved, matched))
            if changed := [incident for incident in current if incident != before.get(incident.id)]:
                with transaction(cursor):
                    replace_rows(cursor, "incident", "id", [_row(one, job, self.revision + 1) for one in changed])
                self._remember(changed)
                self.revision += 1
        return current

    def apply_resolutions(self, cursor: Cursor, ids: list[str]) -> None:
        """Closes at once what its job would close at its next run."""
        with self._lock:
            chosen = "WHERE state = 'open' AND list_contains($ids, id)"
            for (job,) in cursor.execute(f"SELECT DISTINCT job FROM incident {chosen}", {"ids": ids}).fetchall():
                stored = select(cursor, f"{chosen} AND job = $job", {"ids": ids, "job": job})
                self.update(cursor, job, stored, [incident.incident for incident in stored])

    def _as_resolved(self, stored: StoredIncident) -> StoredIncident:
        """Evidence from after the operator's word opens it again."""
        said, incident = self._logbook.resolution(stored.id), stored.incident
        if said and (said.detail.outright or incident.imported or (incident.last_evidence or FOREVER) <= said.ts):
            return StoredIncident(stored.id, incident.ended(said.ts), stored.retracted)
        return stored

    def _remember(self, incidents: list[StoredIncident]) -> None:
        touched = {one.incident.host: dict(self._open.get(one.incident.host, {})) for one in incidents}
        for incident in incidents:
            if incident.state == "open":
                touched[incident.incident.host][incident.id] = incident
            else:
                touched[incident.incident.host].pop(incident.id, None)
        self._open.update(touched)


def select(cursor: Cursor, clauses: str, parameters: object = None) -> list[StoredIncident]:
    rows = cursor.execute(f"SELECT id, episode, state FROM incident {clauses}", parameters).fetchall()
    return [decoded(*row) for row in rows]


def decoded(incident_id: str, incident: str, state: str) -> StoredIncident:
    return StoredIncident(incident_id, _DECODER.decode(incident), state == "retracted")


def of_job(cursor: Cursor, job: str, hosts: list[str] | None = None, since: Micros = 0) -> list[StoredIncident]:
    """Those not closed before `since`, oldest first, with the retracted ones so that their ids can come back."""
    return select(
        cursor,
        f"""WHERE job = $job AND coalesce(closed, {FOREVER}) >= $since AND {OF_HOSTS} ORDER BY opened, id""",
        {"job": job, "hosts": hosts, "since": since},
    )


def from_horizons(cursor: Cursor, job: str, horizons: dict[str, Micros]) -> list[StoredIncident]:
    """By host: those opened from its horizon on, and all imported ones."""
    joined, parameters = horizons_of("host", horizons)
    clauses = f"JOIN {joined} USING (host) WHERE job = $job AND (imported OR opened >= horizon) ORDER BY opened, id"
    return select(cursor, clauses, {**parameters, "job": job})


def reconcile(stored: list[StoredIncident], found: list[Incident]) -> list[StoredIncident]:
    """One host's incidents as they now stand. A stored one that no episode continues is retracted."""
    unclaimed = {incident.id: incident for incident in stored}
    by_start = {_start(incident.incident): incident for incident in sorted(stored, key=lambda i: not i.retracted)}
    exact = [unclaimed.pop(match.id, None) if (match := by_start.get(_start(episode))) else None for episode in found]
    taken = {incident.id for incident in stored}
    current = []
    for episode, match in zip(found, exact, strict=True):
        overlapping = (
            other for other in unclaimed.values() if not other.retracted and _continues(other.incident, episode)
        )
        if match := match or next(overlapping, None):
            unclaimed.pop(match.id, None)
        current.append(StoredIncident(match.id if match else _new_id(episode, taken), episode))
    return current + [StoredIncident(incident.id, incident.incident, retracted=True) for incident in unclaimed.values()]


def _row(stored: StoredIncident, job: str, revision: int) -> dict[str, object]:
    incident = stored.incident
    return (
        {"id": stored.id, "job": job, "host": incident.host, "hosts": incident.hosts, "cause": incident.cause}
        | {"severity": incident.severity, "state": stored.state, "opened": incident.opened, "closed": incident.closed}
        | {"imported": incident.imported, "children": incident.children, "revision": revision}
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


def changed_since(cursor: Cursor, job: str, revision: int) -> list[tuple[str, bool, Micros]]:
    """Each host on which the job has changed incidents, whether those are imported, and the earliest opening."""
    return cursor.execute(
        """SELECT host, imported, min(opened)
        FROM (SELECT unnest(hosts) AS host, imported, opened FROM incident WHERE job = ? AND revision > ?)
        GROUP BY ALL""",
        [job, revision],
    ).fetchall()


class ReplayWindow(NamedTuple):
    """A job replaces `stored` with all that it finds to have lasted until `since`, which began from `start` on."""

    since: Micros
    start: Micros
    stored: list[StoredIncident]


def undecided(cursor: Cursor, job: str, news_from: Micros, hosts: list[str] | None = None) -> ReplayWindow:
    """An open incident may turn out to have ended before the news."""
    earliest = f"SELECT min(opened) FROM incident WHERE job = $job AND state = 'open' AND {OF_HOSTS}"
    since = min(news_from, scalar(cursor, earliest, {"job": job, "hosts": hosts}) or FOREVER)
    stored = of_job(cursor, job, hosts, since)
    return ReplayWindow(since, min([since, *(one.incident.opened for one in stored if not one.retracted)]), stored)


def open_at(cursor: Cursor, at: Micros) -> list[StoredIncident]:
    found = select(
        cursor, f"WHERE state != 'retracted' AND opened <= $at AND coalesce(closed, {FOREVER}) > $at", {"at": at}
    )
    return [StoredIncident(one.id, one.incident.as_of(at)) for one in found]
