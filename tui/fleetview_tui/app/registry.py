"""Every screen, under the name by which an `Open` message asks for it."""

from typing import NamedTuple

from fleetview_tui.screens import (
    availability,
    diff,
    drift,
    events,
    fleet,
    gpu,
    gpu_history,
    host,
    hosts,
    incident,
    incidents,
)
from fleetview_tui.screens.base import BaseScreen


class Entry(NamedTuple):
    screen: type[BaseScreen]
    # A screen with a key also gets a tab in the heading, a line in the help and an entry in the command palette.
    key: str | None = None


SCREENS = {
    "fleet": Entry(fleet.FleetScreen, key="1"),
    "hosts": Entry(hosts.HostsScreen, key="2"),
    "incidents": Entry(incidents.IncidentsScreen, key="3"),
    "events": Entry(events.EventsScreen, key="4"),
    "drift": Entry(drift.DriftScreen, key="5"),
    "availability": Entry(availability.AvailabilityScreen, key="6"),
    "host": Entry(host.HostScreen),
    "gpu": Entry(gpu.GpuScreen),
    "gpu-history": Entry(gpu_history.GpuHistoryScreen),
    "incident": Entry(incident.IncidentScreen),
    "diff": Entry(diff.DiffScreen),
}

# Each one's name, key and class.
TABS = [(name, entry.key, entry.screen) for name, entry in SCREENS.items() if entry.key]
