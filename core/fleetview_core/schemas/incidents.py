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
    # These apply only to a silence.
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
    # Given in an answer that covers several sites.
    site: NotRequired[str]


class IncidentDetail(Incident):
    timeline: list[TimelineEntry]


class ActionResult(TypedDict):
    """What an action recorded, and the present state of the incidents that it concerned."""

    actions: list[OperatorAction]
    incidents: list[Incident]
