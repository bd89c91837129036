"""Reports each `systemctl daemon-reload`, which can take a container's GPUs away."""

from fleetview_agent.sources.base import PeriodicSource
from fleetview_agent.sources.containers import systemd
from fleetview_core.catalog.events import EventKind
from fleetview_core.model.facts import DriverEvent, stable_id
from fleetview_core.util import times
from fleetview_core.util.times import Micros


class SystemdReloadSource(PeriodicSource[Micros | None]):
    name = "systemd"
    in_check = False
    always_listed = False

    def read(self) -> Micros | None:
        return systemd.reload_since_boot(self.host, self.context.boot_time, times.now())

    def report(self, found: Micros | None) -> None:
        if found:
            kind, message = EventKind.SYSTEMD_RELOAD, "systemd reloaded its units"
            self.facts.add_event(DriverEvent(stable_id(kind.value, found), found, found, kind, message, source="agent"))
