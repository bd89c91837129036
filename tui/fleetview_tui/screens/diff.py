"""Two hosts' configuration, side by side."""

from textual.app import ComposeResult

from fleetview_core import schemas
from fleetview_core.client.collector import Client
from fleetview_core.schemas.drift import DriftGroup
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_tui.render import common, drift, hosts
from fleetview_tui.render.common import labelled, plain, titled
from fleetview_tui.screens.base import BaseScreen
from fleetview_tui.widgets.pager import Page, Pager


class DiffScreen(BaseScreen):
    def __init__(self, host: str, other: str | DriftGroup) -> None:
        """Given a line of drift, the other host is a like one that is not in it."""
        super().__init__()
        self._host, self._other, self._pager = host, other, Pager()
        self.crumb = f"{host} against {other if isinstance(other, str) else 'a peer'}"

    def compose(self) -> ComposeResult:
        yield self._pager

    def fetch(self, client: Client, status: schemas.Status, at: str | None) -> Page:
        other = self._other = self._other if isinstance(self._other, str) else _peer(client, self._other, at)
        found, now = client.diff(self._host, other, at=at), times.from_iso(status["time"])
        parts = drift.differences(found, (self._host, other), now, dated=False)
        differing = {one["key"] for one in found}
        settings = sorted(hosts.settings(client.host(self._host, at=at)).items())
        if same := [(key, plain(value)) for key, value in settings if key not in differing]:
            parts.append(titled("The same on both", labelled(same)))
        return self._pager.lay_out(common.spaced(parts))

    def show(self, content: Page) -> None:
        self._pager.show(content)


def _peer(client: Client, line: DriftGroup, at: str | None) -> str:
    """One with no drift of its own, if there is one."""
    lead, drifting = line.lead, {row["host"] for row in client.drift(at=at)}
    like = [
        host["host"]
        for host in client.hosts(sort="name", at=at)
        if host["pool"] == lead["pool"] and host["model"] in (lead["model"] or "").split(" + ") and host["driver"]
    ]
    peer = min((name for name in like if name not in line.hosts), key=lambda name: name in drifting, default=None)
    if peer is None:
        raise FleetviewError("No like host differs from it. On the hosts screen, `d` compares any two.")
    return peer
