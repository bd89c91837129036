"""Every site, with the problems of the selected one."""

from typing import ClassVar

from rich.console import Group, RenderableType
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.util import times
from fleetview_core.util.text import counted
from fleetview_core.util.times import Micros
from fleetview_tui.render import common, sites
from fleetview_tui.screens.base import Request
from fleetview_tui.screens.table import Items, TableScreen
from fleetview_tui.widgets.rows import Column


class SitesScreen(TableScreen[schemas.SiteStatus]):
    TITLE = "Sites"
    DESCRIPTION = "every site and its problems"
    COLUMNS = tuple(Column(title, right=title not in ("Site", "Problems")) for title in sites.HEADINGS)
    DETAIL_HEIGHT = "55%"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "app.tab('fleet')", "Open", tooltip="the selected site")]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "filter"

    def items(self, request: Request) -> Items[schemas.SiteStatus]:
        found = request.status["sites"]
        return Items({site["site"]: site for site in found}, counted(len(found), "site"))

    def cells(self, site: schemas.SiteStatus, now: Micros) -> list[tuple[str, str]]:
        return sites.cells(site)

    def detail(self, site: schemas.SiteStatus, now: Micros) -> RenderableType:
        if (status := site["status"]) is None:
            return Group(common.marked("unknown", site["error"]), common.plain(site["url"], "dim"))
        now = times.from_iso(status["time"])
        problems = [common.problem(one, now) for one in status["problems"] if not one["silenced"]]
        return common.spaced([Group(common.headline(status), *common.caveats(status)), *problems])
