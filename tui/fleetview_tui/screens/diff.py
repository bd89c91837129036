"""Two hosts' configuration, side by side."""

from rich.console import RenderableType

from fleetview_core.client.collector import Client
from fleetview_core.schemas.drift import DriftGroup
from fleetview_core.util.errors import FleetviewError
from fleetview_tui.render import common, drift, hosts
from fleetview_tui.render.common import labelled, plain, titled
from fleetview_tui.screens.base import PageScreen, Request


class DiffScreen(PageScreen):
    def __init__(self, host: str, other: str | DriftGroup) -> None:
        """If `other` is a group of drifting hosts, the host is compared with a peer outside that group."""
        super().__init__()
        self._host, self._other = host, other
        self.title = f"{host} compared with {other if isinstance(other, str) else 'a peer'}"

    def page(self, request: Request) -> RenderableType:
        client, at, now = request.client, request.at, request.now
        other = self._other = self._other if isinstance(self._other, str) else _peer(client, self._other, at)
        found = client.diff(self._host, other, at=at)
        parts = drift.differences(found, (self._host, other), now, dated=False)
        differing = {one["key"] for one in found}
        settings = sorted(hosts.settings(client.host(self._host, at=at)).items())
        if same := [(key, plain(value)) for key, value in settings if key not in differing]:
            parts.append(titled("The same on both", labelled(same)))
        return common.spaced(parts)


def _peer(client: Client, group: DriftGroup, at: str | None) -> str:
    """Prefers a peer that has no drift of its own."""
    lead, drifting = group.lead, {row["host"] for row in client.drift(at=at)}
    peers = [
        host["host"]
        for host in client.hosts(sort="name", at=at)
        if host["pool"] == lead["pool"] and host["model"] in (lead["model"] or "").split(" + ") and host["driver"]
    ]
    peer = min((name for name in peers if name not in group.hosts), key=lambda name: name in drifting, default=None)
    if peer is None:
        raise FleetviewError(
            "No host of the same pool and model differs from it. On the Hosts screen, `d` compares any two hosts."
        )
    return peer
