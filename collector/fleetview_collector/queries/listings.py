"""Pages of stored events and incidents."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.diagnosis import changes, timelines
from fleetview_analysis.model.incidents import Incident
from fleetview_analysis.rules.gpu import driver_events
from fleetview_collector.evaluation.detectors.detector import Lookups
from fleetview_collector.queries import filter_sql
from fleetview_collector.store.db import schema
from fleetview_collector.store.db.database import OF_HOSTS, scalar
from fleetview_collector.store.state import incidents, records
from fleetview_collector.store.state.audit_log import AuditLog, OperatorAction
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_core import schemas
from fleetview_core.catalog import causes
from fleetview_core.catalog.events import EventKind
from fleetview_core.catalog.xids import Meaning, XidClass, details
from fleetview_core.model.facts import IMPORTED, Gpu
from fleetview_core.schemas.filters import Term
from fleetview_core.util import times
from fleetview_core.util.times import FOREVER, Micros, to_iso


@dataclass(frozen=True)
class Selection:
    hosts: list[str] | None = None
    since: Micros = 0
    until: Micros = FOREVER
    offset: int = 0
    limit: int = 10_000
    terms: list[Term] = field(default_factory=list)
    # The fleet as it stood then.
    at: Micros | None = None

    @property
    def parameters(self) -> dict[str, Any]:
        return {"hosts": self.hosts, "since": self.since, "until": self.until}

    @property
    def page(self) -> str:
        return f"LIMIT {self.limit:d} OFFSET {self.offset:d}"


def event_page(
    cursor: Cursor, bench: Lookups, selection: Selection, code: int | None = None, gpu: str | None = None
) -> schemas.Page[schemas.Event]:
    """Newest first."""
    condition, words = filter_sql.for_events(cursor, bench, selection.terms)
    named = [one for one in selection.terms if one.field == "host" or one.hosts or one.words[0] in bench.registry.hosts]
    if not bench.registry.counts_recordings(selection.hosts or named):
        condition += f" AND source != '{IMPORTED}'"
    chosen = f"""FROM ({schema.RESOLVED_EVENTS}) WHERE {OF_HOSTS} AND last_ts >= $since AND ts <= $until
        AND ($code IS NULL OR code = $code) AND ($gpu IS NULL OR gpu = $gpu)
        AND kind NOT IN ({schema.MILESTONE_KINDS}) AND {condition}"""
    parameters = {**selection.parameters, "code": code, "gpu": gpu, **words}
    cursor.execute(
        f"""SELECT ts, last_ts, host, gpu, pci, kind, code, count, message, source, job, "user"
        FROM ({chosen} ORDER BY ts DESC, kind, id {selection.page}) LEFT JOIN event_owner USING (host, id)
        ORDER BY ts DESC, kind, id""",
        parameters,
    )
    items = []
    for at, last, host, card, pci, kind, number, count, message, source, job, user in cursor.fetchall():
        said = details(message)
        meaning = bench.xids.explain(EventKind(kind), number, said.fatal, said.action)
        items.append(
            schemas.Event(
                ts=to_iso(at),
                last=to_iso(last),
                host=host,
                gpu=card,
                pci=pci,
                kind=kind,
                code=number,
                count=count,
                message=message,
                meaning=meaning.name,
                severity="info" if said.recovery == 0 else meaning.severity.value,
                owner=meaning.owner.value,
                pid=said.pid,
                process=said.process,
                source=source,
                job=job,
                user=user,
                fix=_fix(meaning, card),
            )
        )
    return {"items": items, "total": scalar(cursor, f"SELECT count(*) {chosen}", parameters)}


def incident_page(
    cursor: Cursor, bench: Lookups, selection: Selection, cause: str | None, closed_too: bool
) -> schemas.Page[schemas.Incident]:
    """Open before closed, live before imported, then worst first, with parents ahead, and newest first."""
    at = selection.at
    is_open = "state = 'open'" if at is None else f"coalesce(closed, {FOREVER}) > {at:d}"
    condition, words = filter_sql.for_incidents(cursor, bench, selection.terms, is_open)
    where = f"""WHERE ($hosts IS NULL OR list_has_any(hosts, $hosts::VARCHAR[])) AND state != 'retracted'
        AND coalesce(closed, {FOREVER}) >= $since AND opened <= least($until, {at or FOREVER:d})
        AND ($cause IS NULL OR cause = $cause) AND ({is_open} OR $closed_too) AND {condition}"""
    parameters = {**selection.parameters, "cause": cause, "closed_too": closed_too, **words}
    order = f"""NOT ({is_open}), imported,
        CASE WHEN {is_open} THEN (severity != 'critical', severity = 'info', cause = 'application-bug', host != '')
        END, opened DESC, id"""
    found = incidents.select(cursor, f"{where} ORDER BY {order} {selection.page}", parameters)
    found = found if at is None else [StoredIncident(one.id, one.incident.as_of(at)) for one in found]
    return {
        "items": incident_views(cursor, bench, found, at or times.now()),
        "total": scalar(cursor, f"SELECT count(*) FROM incident {where}", parameters),
    }


def incident_detail(cursor: Cursor, bench: Lookups, start: str, at: Micros | None) -> schemas.IncidentDetail | None:
    """By its id, or the start of it."""
    found = incidents.select(cursor, "WHERE starts_with(id, ?) AND state != 'retracted' LIMIT 2", [start])
    if len(found) != 1 or found[0].incident.opened > (at or FOREVER):
        return None
    incident, at = found[0].incident.as_of(at or FOREVER), at or times.now()
    (view,) = incident_views(cursor, bench, [StoredIncident(found[0].id, incident)], at)
    actions = {one.id: one for key in (view["id"], view["parent"] or "") for one in bench.logbook.on_incident(key)}
    for host in incident.hosts:
        silences = bench.logbook.on_host(host, "silence")
        actions |= {
            one.id: one
            for one in silences
            if (one.until or 0) > incident.opened and one.cause in (None, incident.cause)
        }
    done = [one.view() for one in actions.values() if one.ts <= min(at, incident.closed or FOREVER)]
    devices = bench.registry.hosts[incident.host].devices if incident.host else {}
    steps = timelines.of(
        incident, view["changes"], done, lambda gpu: (devices[gpu].gpu if gpu in devices else Gpu(gpu)).name
    )
    return {**view, "timeline": steps}


def incident_views(
    cursor: Cursor, bench: Lookups, found: Sequence[StoredIncident], at: Micros
) -> list[schemas.Incident]:
    """Parents and changes are looked up now, so that late data needs no rewriting."""
    if not found:
        return []
    cursor.execute(
        f"SELECT id, parent FROM ({schema.INCIDENTS_WITH_PARENT}) WHERE id IN (SELECT unnest(?::VARCHAR[]))",
        [[incident.id for incident in found]],
    )
    parents, began = dict(cursor.fetchall()), [changes.onsets(incident.incident) for incident in found]
    names = [name for name in {name for onsets in began for name in onsets} if name in bench.registry.hosts]
    configs = {one.host: one for one in bench.configurations.of(cursor, [bench.registry.hosts[name] for name in names])}
    moments = [at for onsets in began for at in onsets.values()]
    milestones = records.milestones(cursor, names, min(moments) - changes.JUST_BEFORE - changes.BOOTING, max(moments))
    return [
        _view(incident, parents.get(incident.id), changes.before(onsets, configs, milestones), bench.logbook, at)
        for incident, onsets in zip(found, began, strict=True)
    ]


def _view(
    stored: StoredIncident, parent: str | None, changed: list[schemas.Change], audit_log: AuditLog, at: Micros
) -> schemas.Incident:
    incident = stored.incident
    acknowledged = audit_log.acknowledgement((stored.id, parent), incident, at)
    silenced = audit_log.silence_of(incident, incident.closed or at)
    resolved = None if incident.closed is None else audit_log.resolution(stored.id, at)
    return schemas.Incident(
        id=stored.id,
        state=stored.state,
        parent=parent,
        opened=to_iso(incident.opened),
        closed=None if incident.closed is None else to_iso(incident.closed),
        imported=incident.imported,
        **incident.finding(),  # type: ignore[typeddict-item]
        children=incident.children,
        changes=changed,
        acknowledged=acknowledged.view() if acknowledged else None,
        silenced=silenced.view() if silenced else None,
        resolved=resolved.view() if resolved and _closed_by(resolved, incident) else None,
    )


def _closed_by(action: OperatorAction, incident: Incident) -> bool:
    """What a fast clock has stamped ahead of the operator's word closes at its own time."""
    return action.ts == incident.closed or action.ts < min(incident.opened, incident.closed or 0)


def _fix(meaning: Meaning, gpu: str | None) -> str:
    if meaning.xid_class == XidClass.FOLLOW_ON:
        return "It follows from another fault or from a job's end. Look at what came just before it."
    cause = causes.CAUSES[meaning.cause]
    own = cause in driver_events.HAVE_THEIR_OWN_FIX and meaning.severity == cause.severity
    return (cause.fix if own else meaning.action.fix).replace("{gpus}", gpu or "GPU")
