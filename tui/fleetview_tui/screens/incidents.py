"""The list of incidents, with the one under the cursor in full."""

from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.client.collector import Client, Listing
from fleetview_core.util import hostlists, times
from fleetview_core.util.text import counted
from fleetview_core.util.times import Micros
from fleetview_tui.render import common
from fleetview_tui.render.common import mark
from fleetview_tui.screens.actions import ActionScreen, Subject
from fleetview_tui.screens.base import ListScreen
from fleetview_tui.screens.incident import IncidentScreen
from fleetview_tui.widgets.pager import Pager
from fleetview_tui.widgets.rows import Cell, Column, Sheet

_COLUMNS = (
    Column("Cause"),
    Column("Hosts", most=24),
    Column("Age", right=True),
    Column("Owner", optional=1),
    Column("Why"),
)


class _Content(NamedTuple):
    found: Listing[schemas.Incident]
    sheet: Sheet
    now: Micros
    caption: str


class IncidentsScreen(ListScreen, ActionScreen):
    crumb = "Incidents"
    DEFAULT_CSS = "IncidentsScreen .detail { height: 45%; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open", tooltip="Open it, with its timeline"),
        Binding("o", "only_open", "Closed", tooltip="Show closed incidents too, or only open ones"),
    ]

    def __init__(self, cause: str | None = None, host: str | None = None) -> None:
        super().__init__()
        self.crumb = cause or self.crumb
        self._cause, self._host, self._closed_too = cause, host, host is not None
        self._detail = Pager(classes="detail")
        self._incidents: dict[str, schemas.Incident] = {}
        self._now = 0

    def compose(self) -> ComposeResult:
        yield from (*super().compose(), self._detail)

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> _Content:
        closed_too, now = self._closed_too, times.from_iso(status["time"])
        found = client.incidents(
            all=closed_too, cause=self._cause, hosts=self._host, filter=self.filter, at=at, limit=self.limit
        )
        rows = {one["id"]: _cells(one, now, is_nested) for one, is_nested in _nested(found)}
        kind = "incident" if closed_too else "open incident"
        return _Content(found, Sheet(_COLUMNS, rows, f"No {kind}s."), now, counted(found.total, kind))

    def show(self, content: _Content) -> None:
        self._incidents, self._now = {one["id"]: one for one in content.found}, content.now
        self.rows.show(content.sheet)
        self.describe(content.found, content.caption)
        self.explain_selected(from_the_top=False)

    def subject(self) -> Subject | None:
        selected = self._selected()
        return Subject.of(selected) if selected else None

    async def action_open(self) -> None:
        if selected := self._selected():
            await self.dashboard.open(
                IncidentScreen(selected["id"], selected["cause"] if not self._cause else selected["id"])
            )

    def action_only_open(self) -> None:
        self._closed_too = not self._closed_too
        self.dashboard.action_refresh()

    def _selected(self) -> schemas.Incident | None:
        return self._incidents.get(self.rows.selected or "")

    def explain_selected(self, from_the_top: bool) -> None:
        selected = self._selected()
        self._detail.show(common.incident(selected, self._now) if selected else "", from_the_top)


def _nested(found: list[schemas.Incident]) -> list[tuple[schemas.Incident, bool]]:
    """Each with whether it stands under its parent."""
    states = {one["id"]: one["state"] for one in found}
    under: dict[str | None, list[schemas.Incident]] = {}
    for one in found:
        under.setdefault(one["parent"] if states.get(one["parent"] or "") == one["state"] else None, []).append(one)
    return [
        row for top in under.get(None, []) for row in ((top, False), *((one, True) for one in under.get(top["id"], [])))
    ]


def _cells(incident: schemas.Incident, now: Micros, is_nested: bool) -> list[Cell]:
    handling = common.handling(bool(incident["acknowledged"]), bool(incident["silenced"]))
    note = "closed" if incident["closed"] else "imported" if incident["imported"] else handling
    text, style = mark("closed" if incident["closed"] else incident["severity"], incident["cause"])
    return [
        ("└ " * is_nested + text, style),
        hostlists.fold(incident["hosts"]),
        common.age(incident["opened"], now),
        (incident["owner"], "dim"),
        (f"({note}) " * bool(note) + common.brief(incident["summary"]), "dim" if note else ""),
    ]
