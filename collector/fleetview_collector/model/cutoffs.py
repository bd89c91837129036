"""How far retention has gone in the fleet's history."""

from typing import Literal

from msgspec import Struct

from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import DAY, Micros, to_iso

# As the settings name them.
History = Literal["events", "incidents", "configuration", "hosts"]

# A detector compares what it sees with this much of the fleet's past.
LOOKS_BACK = 8 * DAY

_WORDS = {
    "events": "Events",
    "incidents": "Incidents",
    "configuration": "Changes of configuration",
    "hosts": "Departed hosts",
}


class Cutoffs(Struct, frozen=True):
    """What had ended before each of these times may be gone. They never move back, and 0 means that all is kept."""

    events: Micros = 0
    incidents: Micros = 0
    configuration: Micros = 0
    hosts: Micros = 0

    @property
    def final_before(self) -> Micros:
        """What was concluded about earlier times stays as it is, because part of its evidence may be gone."""
        latest = max(self.events, self.configuration)
        return latest and latest + LOOKS_BACK

    def check(self, at: Micros, *needed: History) -> None:
        """Refuses a question about that time, since what is left of it would look like a time without trouble."""
        cutoff, name = max((getattr(self, name), name) for name in needed)
        if at < cutoff:
            raise FleetviewError(
                f"{_WORDS[name]} before {to_iso(cutoff)[:19]}Z are not kept, because of the setting retention.{name}. "
                "Ask about a later time, or use --archive if this collector has an archive."
            )
