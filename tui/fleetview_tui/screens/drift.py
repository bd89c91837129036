"""The differences in configuration, pool by pool."""

from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.client.collector import Client, Listing
from fleetview_core.format.wording import NO_VALUE
from fleetview_core.schemas import drift, filters
from fleetview_core.schemas.drift import Drift, DriftGroup
from fleetview_core.util import hostlists, times
from fleetview_core.util.text import counted
from fleetview_core.util.times import Micros
from fleetview_tui.render import common
from fleetview_tui.render import drift as drift_rendering
from fleetview_tui.render.common import mark
from fleetview_tui.screens.base import ListScreen
from fleetview_tui.screens.diff import DiffScreen
from fleetview_tui.widgets.pager import Pager
from fleetview_tui.widgets.rows import Cell, Column, Sheet

_COLUMNS = (
    Column("Pool", most=14),
    Column("Risk"),
    Column("Hosts", most=24),
    Column("For", right=True, optional=1),
    Column("Difference"),
)


class _Content(NamedTuple):
    lines: dict[str, DriftGroup]
    sheet: Sheet
    now: Micros


class DriftScreen(ListScreen):
    crumb = "Drift"
    DEFAULT_CSS = "DriftScreen .detail { height: 9; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "compare", "Diff", tooltip="Show one of these hosts beside a peer that differs from it"),
        Binding("h", "host", "Host", tooltip="Open its host, or its first one"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._detail = Pager(classes="detail")
        self._content = _Content({}, Sheet([], {}), 0)

    def compose(self) -> ComposeResult:
        yield from (*super().compose(), self._detail)

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> _Content:
        terms, now = filters.parse(self.filter), times.from_iso(status["time"])
        found = drift.lines(row for row in client.drift(at=at) if filters.matches(terms, _fields(row)))
        lines = {_key(line.lead): line for line in sorted(found, key=lambda line: line.lead["pool"] or "")}
        empty = "Nothing matches."
        if not (terms or lines):
            judged = len(client.drift_coverage()["judged"])
            empty = f"● No drift on {counted(judged, 'host')}." if judged else "No host has reported its configuration."
        return _Content(lines, Sheet(_COLUMNS, {key: _cells(line, now) for key, line in lines.items()}, empty), now)

    def show(self, content: _Content) -> None:
        self._content = content
        self.rows.show(content.sheet)
        self.describe(Listing(), f"{counted(len(content.lines), 'difference')}, by pool and then risk")
        self.explain_selected(from_the_top=False)

    def explain_selected(self, from_the_top: bool) -> None:
        line = self._selected()
        self._detail.show(drift_rendering.line(line, self._content.now) if line else "", from_the_top)

    async def action_compare(self) -> None:
        if line := self._selected():
            sides = [hosts[0] for hosts in line.sides.values()] if line.lead["kind"] == "split" else line.hosts[:1]
            await self.dashboard.open(DiffScreen(sides[0], sides[1] if len(sides) > 1 else line))

    async def action_host(self) -> None:
        if line := self._selected():
            await self.dashboard.open_host(line.hosts[0])

    def _selected(self) -> DriftGroup | None:
        return self._content.lines.get(self.rows.selected or "")


def _fields(row: Drift) -> dict[str, list[str | None]]:
    driver = [row["actual"]] if row["key"] == "driver.version" else []
    texts: list[str | None] = [row["key"], row["summary"], row["kind"], row["risk"]]
    return {"host": [row["host"]], "pool": [row["pool"]], "model": [row["model"]], "driver": [*driver], "text": texts}


def _key(lead: Drift) -> str:
    return repr(
        (lead["pool"], lead["model"], lead["kind"], lead["key"], lead["expected"], lead["actual"], lead["gpus"])
    )


def _cells(line: DriftGroup, now: Micros) -> list[Cell]:
    lead = line.lead
    risk = mark("info", lead["kind"]) if lead["kind"] in ("rollout", "change") else mark("warning", lead["risk"])
    return [lead["pool"] or NO_VALUE, risk, hostlists.fold(line.hosts), common.age(line.since, now), lead["summary"]]
