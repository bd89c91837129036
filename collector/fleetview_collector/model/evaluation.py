"""What evaluation has concluded about a host, apart from its incidents. It is stored as the host's checkpoint."""

from dataclasses import dataclass, field

from fleetview_collector.model.registry import ClockNote
from fleetview_core.util.times import FOREVER, Micros


@dataclass(frozen=True)
class HostEvalState:
    # Its readings have stopped; that has opened an incident; it has left the fleet.
    has_stopped: bool = False
    is_unreachable: bool = False
    has_left: bool = False
    # Known GPUs that it no longer should have, and GPUs that it should have but that were never read.
    retired: frozenset[str] = frozenset()
    unread: tuple[str, ...] = ()
    expected: int = 0
    first_seen: Micros = FOREVER
    last_seen: Micros = 0
    look_again_at: Micros | None = None
    # When its readings last resumed after a gap. Other hosts' late readings could show that it was unreachable.
    gaps_until: Micros = 0
    lagging: frozenset[int] = frozenset()
    diagnosed: Micros = 0
    fleet_reported_until: Micros = 0
    # Some of its events count at another time than they are stored under, so each diagnosis reads its whole past.
    has_strays: bool = False
    clock_note: ClockNote = field(default_factory=ClockNote)
    # Why its latest diagnosis failed. The other fields are then those of the one before.
    error: str | None = None
    # Names the rules and settings under which its whole history was last diagnosed.
    rules: str = ""


NOT_DIAGNOSED = HostEvalState()
