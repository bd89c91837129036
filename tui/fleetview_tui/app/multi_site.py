"""The dashboard over several sites: a list of them all, and the usual screens for one site at a time."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from textual.app import SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.client.multi_site import MultiSiteClient
from fleetview_core.config.settings import Settings
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import Micros
from fleetview_tui.app.dashboard import Dashboard
from fleetview_tui.app.heading import Freshness
from fleetview_tui.app.polling import Poller
from fleetview_tui.render import sites
from fleetview_tui.screens.sites import SitesScreen

# The list waits this long for a site, and then shows that site's previous answer.
WAIT_SECONDS = 0.5
# While one site is shown, the others are polled this often.
OTHER_SITES_SECONDS = 10


class SitesDashboard(Dashboard):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("0", "sites", "Sites:", tooltip=SitesScreen.DESCRIPTION)]

    def __init__(
        self, client: MultiSiteClient, site: str | None, theme_name: str | None = None, at: Micros | None = None
    ) -> None:
        # The list of sites makes no call through this placeholder.
        super().__init__(Client(Settings()), theme_name, at)
        self._client, self._site, self._other_sites = client, site, ""

    @property
    def _site_list(self) -> SitesScreen | None:
        """The list of sites, while it is the current screen."""
        return next((screen for screen in self.trail if isinstance(screen, SitesScreen)), None)

    async def start(self) -> None:
        await (self.open_site(self._site) if self._site else self.action_sites())

    def extra_hints(self) -> list[tuple[str, str]]:
        return [] if self._site_list else [("0", f"Sites ({self._other_sites})" if self._other_sites else "Sites")]

    async def find_hosts(self, query: str) -> list[schemas.HostSummary]:
        return [] if self._site_list else await super().find_hosts(query)

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        yield SystemCommand("Sites", SitesScreen.DESCRIPTION, self.action_sites)
        for name in self._client.names:
            yield SystemCommand(f"Site {name}", "open this site", partial(self.open_site, name))
        yield from super().get_system_commands(screen)

    async def action_sites(self) -> None:
        if not self._site_list:
            self.use_poller(Poller(self.poller.client, Freshness("the sites"), self._status_of_all))
            await self.show_tab("sites", SitesScreen)

    async def action_tab(self, name: str) -> None:
        if not self._site_list:
            await super().action_tab(name)
        elif selected := self._site_list.selected:
            await self.open_site(selected["site"], name)

    async def leave_tab(self) -> None:
        await (
            self.action_tab("fleet")
            if self.trail[0] not in map(self.tabs.get, ("fleet", "sites"))
            else self.action_sites()
        )

    async def open_site(self, site: str, tab: str = "fleet") -> None:
        try:
            client = self._client.client(site)
        except FleetviewError as error:
            self.notify(str(error), severity="error", markup=False)
            return
        if site != self._site:
            # One site's rows must never be acted on through another site's client.
            await self.action_sites()
            for name in self.tabs.keys() - {"sites"}:
                self.uninstall_screen(name)
                self.tabs.pop(name).remove()
        self._site, self._other_sites = site, ""
        self.use_poller(Poller(client, Freshness(client.url, site=site), partial(self._status_of_one, client)))
        await super().action_tab(tab)

    def _status_of_all(self, at: str | None) -> schemas.Status:
        # Each site's row reports its own errors.
        return {**self._client.status(at=at, wait=WAIT_SECONDS), "collector_errors": []}

    def _status_of_one(self, client: Client, at: str | None) -> schemas.Status:
        others = self._client.status(wait=0, fresh_for=OTHER_SITES_SECONDS)
        self._other_sites = sites.other_sites(others, self._site)
        return client.status(at=at)
