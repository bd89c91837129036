"""Incidents, and what operators do about them."""

from typing import Literal, NotRequired, TypedDict

from fleetview_core.schemas.common import Change, Finding, TimelineEntry

ActionKind = Literal["ack", "silence", "resolve", "forget"]


class OperatorAction(TypedDict):
    """Something that an operator did."""

    id: str
    kind: ActionKind
    ts: str
    by: str
    comment: str
    hosts: list[str]
    incident: str | None
    gpu: str | None
    # These are of a silence.
    cause: str | None
    maintenance: bool
    until: str | None
    ended_by: str | None


class Incident(Finding):
    id: str
    state: str
    parent: str | None
    opened: str
    closed: str | None
    imported: bool
    children: list[str]
    # What happened on its hosts just before it, latest first.
    changes: list[Change]
    acknowledged: OperatorAction | None
    silenced: OperatorAction | None
    resolved: OperatorAction | None
    # Here and below, given in an answer that covers several sites.
    site: NotRequired[str]


class IncidentDetail(Incident):
    timeline: list[TimelineEntry]


class ActionResult(TypedDict):
    """Of an action: what was recorded, and the incidents that it concerned, as they now stand."""

    actions: list[OperatorAction]
    incidents: list[Incident]
