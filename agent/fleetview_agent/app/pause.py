"""An operator's pause. It is kept on disk, so that it lasts through the reboot that a driver upgrade needs."""

import contextlib
from pathlib import Path

from fleetview_core.util import times
from fleetview_core.util.folders import write_atomically
from fleetview_core.util.times import DAY, Micros

LONGEST = 7 * DAY


class Pause:
    def __init__(self, file: Path) -> None:
        self._file, self._until = file, 0
        with contextlib.suppress(OSError, ValueError):
            self._until = int(file.read_text())

    @property
    def until(self) -> Micros | None:
        """None unless it is in force. A clock that was put back does not stretch it for ever."""
        return self._until if 0 < self._until - times.now() <= LONGEST else None

    def set(self, length: Micros) -> None:
        """0 ends it."""
        self._until = times.now() + length if length else 0
        with contextlib.suppress(OSError):
            write_atomically(self._file, b"%d" % self._until)
