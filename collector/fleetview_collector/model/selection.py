"""Which part of the fleet and of its past a request asks about."""

from dataclasses import dataclass, field

from fleetview_core.schemas.filters import Term
from fleetview_core.util.times import FOREVER, Micros


@dataclass(frozen=True)
class Selection:
    hosts: list[str] | None = None
    since: Micros = 0
    until: Micros = FOREVER
    offset: int = 0
    limit: int = 10_000
    terms: list[Term] = field(default_factory=list)
    # The fleet as it stood then.
    at: Micros | None = None
