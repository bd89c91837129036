"""The driver's events, newest first. Events that are alike share a row."""

from typing import ClassVar

from rich.console import RenderableType
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.format import event_rows, wording
from fleetview_core.util import hostlists, times
from fleetview_core.util.text import counted
from fleetview_core.util.times import Micros
from fleetview_tui.render import history
from fleetview_tui.render.common import labelled, mark, plain
from fleetview_tui.screens.base import Request
from fleetview_tui.screens.table import Items, TableScreen
from fleetview_tui.widgets.rows import Cell, Column

# Grouping leaves far fewer rows than there are events.
_EVENTS_PER_ROW = 3


class EventsScreen(TableScreen[list[schemas.Event]]):
    TITLE = "Events"
    DESCRIPTION = "Xids and other driver messages"
    COLUMNS = (
        Column("Time"),
        Column("Hosts", max_width=24),
        Column("GPU", optional=1),
        Column("Event"),
        Column("Process", max_width=32, optional=2),
        Column("Meaning"),
    )
    DETAIL_HEIGHT = 8
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "open", "Host", tooltip="of this row, or its first host")]

    def __init__(self, host: str | None = None) -> None:
        super().__init__(follows_top=True)
        self._host = host

    def items(self, request: Request) -> Items[list[schemas.Event]]:
        client, at = request.client, request.at
        found = client.events(hosts=self._host, filter=self.filter, until=at, limit=self.limit * _EVENTS_PER_ROW)
        has_more, empty = len(found) < found.total, "No driver events."
        if not found and request.status["hosts"]["total"] and not self.filter:
            empty += f" {wording.observed(client.availability(hosts=self._host, until=at))}"
        caption = (f"the latest {len(found):,} of " if has_more else "") + counted(found.total, "event")
        return Items({_key(row[0]): row for row in reversed(event_rows.grouped(found))}, caption, empty, has_more)

    def cells(self, row: list[schemas.Event], now: Micros) -> list[Cell]:
        first, gpus = row[0], {(event["host"], event["pci"]) for event in row}
        return [
            times.format_local(times.from_iso(first["ts"]), now),
            hostlists.fold(host for host, _ in gpus),
            (first["pci"] or "" if len(gpus) == 1 else f"{len(gpus):,} GPUs", "dim"),
            mark(first["severity"], history.event_name(row)),
            (", ".join(filter(None, (first["process"], first["job"]))), "dim"),
            first["meaning"],
        ]

    def detail(self, row: list[schemas.Event], now: Micros) -> RenderableType:
        event = row[0]
        name = wording.code_name(event["kind"], event["code"])
        lines = [(name, f"{event['meaning']}: {event['severity']}, {event['owner']}"), ("Fix", event["fix"])]
        lines += [("Job", ", ".join(filter(None, (event["job"], event["user"]))))] if event["job"] else []
        return labelled(((label, plain(text)) for label, text in [*lines, ("Message", event["message"])]), 0)

    def action_open(self) -> None:
        if row := self.selected:
            self.open("host", row[0]["host"])


def _key(event: schemas.Event) -> str:
    return f"{event['ts']} {event['host']} {event['pci']} {event['kind']} {event['code']} {event['severity']}"
