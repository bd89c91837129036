"""Availability over a period, by pool and by cause."""

from functools import partial
from typing import ClassVar

from rich.console import Group, RenderableType
from rich.table import Table
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.format import wording
from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR
from fleetview_tui.render import common, history
from fleetview_tui.render.common import plain
from fleetview_tui.screens.base import Cache, PageScreen, Request, Update
from fleetview_tui.widgets import theme

PERIODS = (HOUR, DAY, 7 * DAY, 30 * DAY, 90 * DAY)
GROUPINGS: tuple[schemas.AvailabilityGrouping, ...] = ("pool", "model", "driver", "host")
MOST_GROUPS = 50
CACHE_SECONDS = 10


class AvailabilityScreen(PageScreen):
    TITLE = "Availability"
    DESCRIPTION = "the share of GPU time that was usable"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("minus", "zoom(1)", "Longer", key_display="-", tooltip="period, up to 90 days"),
        Binding("plus,equals_sign", "zoom(-1)", "Shorter", key_display="+", tooltip="period, down to an hour"),
        Binding("s", "group", "Group", tooltip="by pool, model, driver or host"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._period, self._grouping, self._pages = PERIODS.index(7 * DAY), 0, Cache[Update]()

    def fetch(self, request: Request) -> Update:
        key = (self._period, self._grouping, self.pager.room, request.at)
        return self._pages.get(key, CACHE_SECONDS, partial(super().fetch, request))

    def page(self, request: Request) -> RenderableType:
        period, by, (width, height) = PERIODS[self._period], GROUPINGS[self._grouping], self.pager.room
        since, until = times.to_iso(max(0, request.now - period)), request.status["time"]
        grouped = request.client.availability(by=by, since=since, until=until, points=max(2, width))
        return _page(grouped, request.client.availability(by="cause", since=since, until=until), period, width, height)

    def action_zoom(self, steps: int) -> None:
        self._period = max(0, min(self._period + steps, len(PERIODS) - 1))
        self.reload()

    def action_group(self) -> None:
        self._grouping = (self._grouping + 1) % len(GROUPINGS)
        self.reload()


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
