"""The time that the agent stamps on what it sees."""

import time

from fleetview_core.util import times
from fleetview_core.util.times import SECOND, Micros

# The collector's time is known only to within a few seconds.
NOTABLE_SKEW = 10 * SECOND


class Clock:
    """The host's own clock, except that a step away from the collector's time is not followed."""

    def __init__(self) -> None:
        self._boot = times.now() - _uptime()
        self._stepped_at, self._agreed = 0.0, False
        # The steps of the host's clock that have not been followed. Positive if they were forwards.
        self.resisted: Micros = 0

    def now(self) -> Micros:
        wall = times.now()
        boot = wall - _uptime()
        if abs(boot - self._boot) > NOTABLE_SKEW:
            self._stepped_at = time.monotonic()
            resisted = self.resisted + boot - self._boot
            self.resisted = resisted if self._agreed and abs(resisted) >= NOTABLE_SKEW else 0
        self._boot = boot
        return wall - self.resisted

    def compare(self, ahead: Micros, measured_at: float) -> None:
        """Takes how far the host's clock was ahead of the collector's, at a monotonic time."""
        if measured_at > self._stepped_at:
            self.resisted = self.resisted if abs(ahead) >= NOTABLE_SKEW else 0
            self._agreed = abs(ahead - self.resisted) < NOTABLE_SKEW


def _uptime() -> Micros:
    """Unlike the monotonic clock, this goes on through a suspend."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1000
