"""One incident: why, whose, what to do, what changed before it, and its course."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.util import times
from fleetview_tui.render import common
from fleetview_tui.screens.actions import ActionScreen, Subject
from fleetview_tui.widgets.pager import Page, Pager


class IncidentScreen(ActionScreen):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Host", tooltip="Open its host, or its first one")
    ]

    def __init__(self, incident_id: str, crumb: str) -> None:
        super().__init__()
        self._incident_id, self.crumb, self._pager = incident_id, crumb, Pager()
        self._incident: schemas.IncidentDetail | None = None

    def compose(self) -> ComposeResult:
        yield self._pager

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> tuple[schemas.IncidentDetail, Page]:
        found, now = client.incident(self._incident_id, at=at), times.from_iso(status["time"])
        return found, self._pager.lay_out(common.incident_detail(found, now))

    def show(self, content: tuple[schemas.IncidentDetail, Page]) -> None:
        self._incident = content[0]
        self._pager.show(content[1])

    def subject(self) -> Subject | None:
        return Subject.of(self._incident) if self._incident else None

    async def action_open(self) -> None:
        if self._incident:
            await self.dashboard.open_host(self._incident["hosts"][0])
