"""The list of incidents, with the selected one in full."""

from typing import ClassVar, NamedTuple

from rich.console import RenderableType
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.util import hostlists
from fleetview_core.util.text import counted
from fleetview_core.util.times import Micros
from fleetview_tui.render import common
from fleetview_tui.render.common import mark
from fleetview_tui.screens.actions import ActionScreen, Subject
from fleetview_tui.screens.base import Request
from fleetview_tui.screens.table import Items, TableScreen
from fleetview_tui.widgets.rows import Cell, Column


class _Row(NamedTuple):
    incident: schemas.Incident
    is_under_parent: bool


class IncidentsScreen(TableScreen[_Row], ActionScreen):
    TITLE = "Incidents"
    DESCRIPTION = "each fault, with its cause and fix"
    COLUMNS = (
        Column("Cause"),
        Column("Hosts", max_width=24),
        Column("Age", right=True),
        Column("Owner", optional=1),
        Column("Why"),
    )
    DETAIL_HEIGHT = "45%"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="the incident, with its timeline"),
        Binding("o", "toggle_closed", "Closed", tooltip="incidents too, or only open ones"),
    ]

    def __init__(self, cause: str | None = None, host: str | None = None) -> None:
        super().__init__()
        self.title = cause or self.TITLE
        self._cause, self._host, self._closed_too = cause, host, host is not None

    def items(self, request: Request) -> Items[_Row]:
        closed_too = self._closed_too
        found = request.client.incidents(
            all=closed_too, cause=self._cause, hosts=self._host, filter=self.filter, at=request.at, limit=self.limit
        )
        rows, kind = {row.incident["id"]: row for row in _nested(found)}, "incident" if closed_too else "open incident"
        return Items(rows, counted(found.total, kind), f"No {kind}s.", len(found) < found.total)

    def cells(self, row: _Row, now: Micros) -> list[Cell]:
        incident = row.incident
        handling = common.handling(bool(incident["acknowledged"]), bool(incident["silenced"]))
        note = "closed" if incident["closed"] else "imported" if incident["imported"] else handling
        text, style = mark("closed" if incident["closed"] else incident["severity"], incident["cause"])
        return [
            ("└ " * row.is_under_parent + text, style),
            hostlists.fold(incident["hosts"]),
            common.age(incident["opened"], now),
            (incident["owner"], "dim"),
            (f"({note}) " * bool(note) + common.brief(incident["summary"]), "dim" if note else ""),
        ]

    def detail(self, row: _Row, now: Micros) -> RenderableType:
        return common.incident(row.incident, now)

    def subject(self) -> Subject | None:
        return Subject.of(self.selected.incident) if self.selected else None

    def action_open(self) -> None:
        if self.selected:
            incident = self.selected.incident
            self.open("incident", incident["id"], incident["id"] if self._cause else incident["cause"])

    def action_toggle_closed(self) -> None:
        self._closed_too = not self._closed_too
        self.reload()


def _nested(found: list[schemas.Incident]) -> list[_Row]:
    """Puts each incident under its parent, where both are open or both are closed."""
    states = {one["id"]: one["state"] for one in found}
    under: dict[str | None, list[schemas.Incident]] = {}
    for one in found:
        under.setdefault(one["parent"] if states.get(one["parent"] or "") == one["state"] else None, []).append(one)
    return [_Row(one, one is not top) for top in under.get(None, []) for one in (top, *under.get(top["id"], []))]
