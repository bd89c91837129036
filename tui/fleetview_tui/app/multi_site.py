"""The dashboard over several sites: a list of them all, and the usual screens for one at a time."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.client.multi_site import MultiSiteClient
from fleetview_core.config.settings import Settings
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import Micros
from fleetview_tui.app import heading
from fleetview_tui.app.dashboard import Dashboard
from fleetview_tui.render import sites
from fleetview_tui.screens.base import BaseScreen
from fleetview_tui.screens.sites import SitesScreen

# The list waits this long for a site, and then shows it as it last answered.
PATIENCE_SECONDS = 0.5
# From within one site, the others are asked this often.
ELSEWHERE_SECONDS = 10


class SitesDashboard(Dashboard):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("0", "sites")]

    def __init__(
        self, sites_client: MultiSiteClient, site: str | None, theme: str | None = None, at: Micros | None = None
    ) -> None:
        # Until a site is chosen, nothing is asked through the client.
        super().__init__(sites_client.client(site) if site else Client(Settings()), theme, at)
        self._sites_client, self._site, self._list = sites_client, site, SitesScreen()
        self._elsewhere, self.freshness.site = "", site
        self._tops["Sites"] = self._list
        if site is None:
            self._stack, self.freshness.url = [self._list], "the sites"

    def commands(self) -> dict[str, str]:
        return (
            {"Sites": "sites"}
            | {f"Site {name}": f"site('{name}')" for name in self._sites_client.names}
            | super().commands()
        )

    @property
    def has_hosts(self) -> bool:
        return self.view is not self._list

    async def action_sites(self) -> None:
        if self.view is not self._list:
            self._start_over(heading.Freshness("the sites", times.now()))
            await self._go([self._list])

    async def action_top(self, name: str) -> None:
        if self.view is not self._list:
            await super().action_top(name)
        elif self._list.rows.selected:
            await self.action_site(self._list.rows.selected, name)

    async def action_site(self, site: str, view: str = "Fleet") -> None:
        try:
            self.client = self._sites_client.client(site)
        except FleetviewError as error:
            self.notify(str(error), severity="error", markup=False)
            return
        # One site's rows must never be acted on through another's client.
        left = [one for one in self._tops.values() if one is not self._list] if site != self._site else []
        self._tops = {name: one for name, one in self._tops.items() if one not in left}
        self._site, self._elsewhere = site, ""
        self._start_over(heading.Freshness(self.client.url, times.now(), site=site))
        await super().action_top(view)
        for one in left:
            if one.parent:
                one.remove()

    async def action_back(self) -> None:
        if self.view is self._tops.get("Fleet") and not self.view.undo():
            await self.action_sites()
        elif self.view not in (self._list, self._tops.get("Fleet")):
            await super().action_back()

    def _status(self, client: Client, view: BaseScreen, at: str | None) -> schemas.Status:
        if view is self._list:
            status = self._sites_client.status(at=at, patience=PATIENCE_SECONDS)
            # Its rows tell of each site's errors.
            return {**status, "collector_errors": []}
        others = self._sites_client.status(patience=0, fresh_for=ELSEWHERE_SECONDS)
        self._elsewhere = sites.elsewhere(others, self._site)
        return super()._status(client, view, at)

    def _own_hints(self) -> list[tuple[str, str]]:
        if self.view is self._list:
            return []
        return [("0", f"Sites ({self._elsewhere})" if self._elsewhere else "Sites")]
