"""Every site, with what is wrong at the one under the cursor."""

from typing import ClassVar

from rich.console import Group
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.util import times
from fleetview_tui.render import common, sites
from fleetview_tui.screens.base import BaseScreen
from fleetview_tui.widgets.pager import Pager
from fleetview_tui.widgets.rows import Column, Rows, Sheet

_COLUMNS = [Column(title, right=title not in ("Site", "Problems")) for title in sites.HEADINGS]


class SitesScreen(BaseScreen):
    crumb = "Sites"
    DEFAULT_CSS = "SitesScreen .detail { height: 55%; }"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "app.top('Fleet')", "Open", tooltip="Go to this site")]

    def __init__(self) -> None:
        super().__init__()
        self.rows, self._detail = Rows(), Pager(classes="detail")
        self._sites: dict[str, schemas.SiteStatus] = {}

    def compose(self) -> ComposeResult:
        yield from (self.rows, self._detail)

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> list[schemas.SiteStatus]:
        return status["sites"]

    def show(self, content: list[schemas.SiteStatus]) -> None:
        self._sites = {site["site"]: site for site in content}
        self.rows.show(Sheet(_COLUMNS, {site["site"]: sites.cells(site) for site in content}))
        self._explain(from_the_top=False)

    def on_rows_moved(self) -> None:
        self._explain(from_the_top=True)

    def _explain(self, from_the_top: bool) -> None:
        if site := self._sites.get(self.rows.selected or ""):
            status, where = site["status"], common.plain(site["url"], "dim")
            if status is None:
                self._detail.show(Group(common.marked("unknown", site["error"]), where), from_the_top)
                return
            now = times.from_iso(status["time"])
            problems = [common.problem(one, now) for one in status["problems"] if not one["silenced"]]
            top = Group(common.headline(status), *common.caveats(status))
            self._detail.show(common.spaced([top, *problems]), from_the_top)
