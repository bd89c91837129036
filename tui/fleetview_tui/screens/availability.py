"""Availability over a period, by pool and by cause."""

import time
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.table import Table
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.format import wording
from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR
from fleetview_tui.render import common, history
from fleetview_tui.render.common import plain
from fleetview_tui.screens.base import BaseScreen
from fleetview_tui.widgets import theme
from fleetview_tui.widgets.pager import Page, Pager

PERIODS = (HOUR, DAY, 7 * DAY, 30 * DAY, 90 * DAY)
GROUPINGS: tuple[schemas.AvailabilityGrouping, ...] = ("pool", "model", "driver", "host")
MOST_GROUPS = 50
KEPT_SECONDS = 10


class AvailabilityScreen(BaseScreen):
    crumb = "Availability"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("minus", "zoom(1)", "Longer", key_display="-", tooltip="A longer period, up to 90 days"),
        Binding("plus,equals_sign", "zoom(-1)", "Shorter", key_display="+", tooltip="A shorter one, down to an hour"),
        Binding("s", "group", "Group", tooltip="Group by pool, model, driver or host"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._pager, self._period, self._grouping = Pager(), PERIODS.index(7 * DAY), 0
        self._kept: tuple[object, float, Page] | None = None

    def compose(self) -> ComposeResult:
        yield self._pager

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> Page:
        period, by, (width, height) = PERIODS[self._period], GROUPINGS[self._grouping], self._pager.room
        asked, kept = (period, by, width, height, at), self._kept
        if not kept or kept[0] != asked or time.monotonic() - kept[1] > KEPT_SECONDS:
            since, until = times.to_iso(max(0, times.from_iso(status["time"]) - period)), status["time"]
            grouped = client.availability(by=by, since=since, until=until, points=max(2, width))
            causes = client.availability(by="cause", since=since, until=until)
            kept = self._kept = (
                asked,
                time.monotonic(),
                self._pager.lay_out(_page(grouped, causes, period, width, height)),
            )
        return kept[2]

    def show(self, content: Page) -> None:
        self._pager.show(content)

    def action_zoom(self, steps: int) -> None:
        self._period = max(0, min(self._period + steps, len(PERIODS) - 1))
        self.dashboard.action_refresh()

    def action_group(self) -> None:
        self._grouping = (self._grouping + 1) % len(GROUPINGS)
        self.dashboard.action_refresh()


def _page(
    grouped: schemas.Availability, causes: schemas.Availability, period: int, width: int, height: int
) -> RenderableType:
    if not grouped["groups"]:
        return history.availability(grouped)
    title = plain(f"Last {times.format_duration(period)}: ", "bold") + history.availability_headline(grouped)
    tables: list[RenderableType] = [
        history.figures_table(wording.availability_table(found["by"], found["groups"][:MOST_GROUPS]), 1)
        for found in (grouped, causes)
        if found["groups"]
    ]
    if width >= theme.WIDE + 10:
        side_by_side = Table.grid(padding=(0, 6))
        side_by_side.add_row(*tables)
        tables = [side_by_side]
    chart = history.usable_chart(grouped, max(6, height // 3))
    notes = [plain(note, "dim") for note in wording.availability_notes(grouped)]
    return common.spaced([Group(title, chart), *tables, *notes])
