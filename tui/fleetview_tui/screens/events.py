"""The driver's events as they come, newest first, with storms folded and each one explained."""

from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.client.collector import Client, Listing
from fleetview_core.format import event_rows, wording
from fleetview_core.util import hostlists, times
from fleetview_core.util.text import counted
from fleetview_core.util.times import Micros
from fleetview_tui.render.common import labelled, mark, plain
from fleetview_tui.screens.base import ListScreen
from fleetview_tui.widgets.pager import Pager
from fleetview_tui.widgets.rows import Cell, Column, Sheet

# Folding leaves far fewer rows than there are events.
_EVENTS_PER_ROW = 3
_COLUMNS = (
    Column("Time"),
    Column("Hosts", most=24),
    Column("GPU", optional=1),
    Column("Event"),
    Column("Process", most=32, optional=2),
    Column("Meaning"),
)


class _Content(NamedTuple):
    found: Listing[schemas.Event]
    rows: dict[str, list[schemas.Event]]
    sheet: Sheet


class EventsScreen(ListScreen):
    crumb = "Events"
    DEFAULT_CSS = "EventsScreen .detail { height: 8; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Host", tooltip="Open its host, or its first one")
    ]

    def __init__(self, host: str | None = None) -> None:
        super().__init__(follows_top=True)
        self._host, self._detail = host, Pager(classes="detail")
        self._folded: dict[str, list[schemas.Event]] = {}

    def compose(self) -> ComposeResult:
        yield from (*super().compose(), self._detail)

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> _Content:
        found = client.events(hosts=self._host, filter=self.filter, until=at, limit=self.limit * _EVENTS_PER_ROW)
        rows = {_key(row[0]): row for row in reversed(event_rows.folded(found))}
        now = times.from_iso(status["time"])
        empty = "No driver events."
        if not found and status["hosts"]["total"] and not self.filter:
            empty += f" {wording.observed(client.availability(hosts=self._host, until=at))}"
        return _Content(found, rows, Sheet(_COLUMNS, {key: _cells(row, now) for key, row in rows.items()}, empty))

    def show(self, content: _Content) -> None:
        self._folded, found = content.rows, content.found
        self.rows.show(content.sheet)
        self.describe(
            found, f"the latest {len(found):,} of " * (len(found) < found.total) + counted(found.total, "event")
        )
        self.explain_selected(from_the_top=False)

    def explain_selected(self, from_the_top: bool) -> None:
        rows = []
        for event in self._folded.get(self.rows.selected or "", [])[:1]:
            name = wording.code_name(event["kind"], event["code"])
            rows = [(name, f"{event['meaning']}: {event['severity']}, {event['owner']}"), ("Fix", event["fix"])]
            rows += [("Job", ", ".join(filter(None, (event["job"], event["user"]))))] if event["job"] else []
            rows.append(("Line", event["message"]))
        self._detail.show(labelled(((label, plain(text)) for label, text in rows), 0), from_the_top)

    async def action_open(self) -> None:
        if row := self._folded.get(self.rows.selected or ""):
            await self.dashboard.open_host(row[0]["host"])


def _key(event: schemas.Event) -> str:
    return f"{event['ts']} {event['host']} {event['pci']} {event['kind']} {event['code']} {event['severity']}"


def _cells(row: list[schemas.Event], now: Micros) -> list[Cell]:
    first, lines, gpus = row[0], sum(event["count"] for event in row), {(event["host"], event["pci"]) for event in row}
    name = wording.code_name(first["kind"], first["code"]) + (f" ×{lines:,}" if lines > 1 else "")
    return [
        times.format_local(times.from_iso(first["ts"]), now),
        hostlists.fold(host for host, _ in gpus),
        (first["pci"] or "" if len(gpus) == 1 else f"{len(gpus):,} GPUs", "dim"),
        mark(first["severity"], name),
        (", ".join(filter(None, (first["process"], first["job"]))), "dim"),
        first["meaning"],
    ]
