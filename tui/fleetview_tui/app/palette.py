"""The command palette: any host, and every screen."""

from functools import partial
from typing import TYPE_CHECKING, cast

from textual.command import DiscoveryHit, Hit, Hits, Provider

from fleetview_core.util.errors import FleetviewError
from fleetview_tui.render.common import plain

if TYPE_CHECKING:
    from fleetview_tui.app.dashboard import Dashboard

MOST_HOSTS = 20


class Places(Provider):
    @property
    def _dashboard(self) -> "Dashboard":
        return cast("Dashboard", self.app)

    async def discover(self) -> Hits:
        for name, action in self._dashboard.commands().items():
            yield DiscoveryHit(name, partial(self.app.run_action, action))

    async def search(self, query: str) -> Hits:
        dashboard, wanted = self._dashboard, query.strip().lower()
        for name, action in dashboard.commands().items():
            if wanted in name.lower():
                yield Hit(0.9, plain(name), partial(self.app.run_action, action), text=name)
        if not dashboard.has_hosts:
            return
        try:
            hosts = await dashboard.in_background(
                lambda client: client.hosts(filter=query, sort="name", limit=MOST_HOSTS)
            )
        except FleetviewError:
            return
        for rank, host in enumerate(hosts):
            label = plain(f"{host['host']}  {'recording' if host['imported'] else host['state']}")
            score = 1 if host["host"].lower() == wanted else 0.8 - rank / 100
            yield Hit(score, label, partial(dashboard.open_host, host["host"]), text=host["host"])
