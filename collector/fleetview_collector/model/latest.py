"""Each device's newest reading, as a value that never changes and is cheap to replace."""

from dataclasses import dataclass

import numpy as np

from fleetview_analysis.model.clocks import CLOCK_AHEAD
from fleetview_collector.model.batch import COLUMN, Floats, Integers
from fleetview_core.util.times import Micros


def source_of(steps: Integers, imported: Integers) -> Integers:
    """One number for a reading's interval and for whether it is a recording's."""
    return 2 * steps + imported


@dataclass(frozen=True)
class LatestReadings:
    """Its arrays go by device key, with a spare last entry so that key -1 reads as "never read".

    Copying a large fleet's values at each commit would cost more than the commit. So versions share one buffer of
    rows, a new version only appends to it, and each has its own index.
    """

    times: Integers
    # No stored reading is later than this, even one from a wrong clock.
    highest: Integers
    # See `source_of`.
    sources: Integers
    _row: Integers
    # Row 0 has no values.
    _buffer: Floats
    _used: int

    @classmethod
    def of(cls, times: Integers, values: Floats) -> "LatestReadings":
        times, buffer = np.append(times, 0), np.vstack([np.full(len(COLUMN), np.nan), values])
        return cls(times, times, np.zeros_like(times), np.append(np.arange(1, len(buffer)), 0), buffer, len(buffer))

    @classmethod
    def empty(cls) -> "LatestReadings":
        return cls.of(np.zeros(0, np.int64), np.zeros((0, len(COLUMN))))

    def column(self, metric: str, keys: Integers) -> Floats:
        values: Floats = self._buffer[self._row[keys], COLUMN[metric]]
        return values

    def value(self, metric: str, key: int) -> float:
        return self._buffer.item(self._row.item(key), COLUMN[metric])

    def row(self, key: int) -> list[float]:
        values: list[float] = self._buffer[self._row[key]].tolist()
        return values

    def rows(self, keys: Integers) -> Floats:
        return self._buffer.take(self._row[keys], axis=0)

    def with_room_for(self, keys: int) -> "LatestReadings":
        if (more := keys + 1 - len(self.times)) <= 0:
            return self
        arrays = self.times, self.highest, self.sources, self._row
        times, highest, sources, row = (np.pad(array, (0, more)) for array in arrays)
        return LatestReadings(times, highest, sources, row, self._buffer, self._used)

    def with_readings(
        self, keys: Integers, moments: Integers, sources: Integers, values: Floats, now: Micros
    ) -> "LatestReadings":
        """The rows are in the order of key and time. Call it only on the version that was published last."""
        last = np.flatnonzero(np.diff(keys, append=-1))
        keys, moments = keys[last], moments[last]
        times, highest, own_sources, row = self.times.copy(), self.highest.copy(), self.sources.copy(), self._row.copy()
        before, buffer, used = times[keys], self._buffer, self._used
        highest[keys] = np.maximum(highest[keys], moments)
        newer = (moments >= before) | ((before > now + CLOCK_AHEAD) & (np.abs(now - moments) < CLOCK_AHEAD))
        keys, last = keys[newer], last[newer]
        if used + len(keys) > len(buffer):
            buffer, used = np.empty((len(row) * 5 // 4 + len(keys) + 1, len(COLUMN))), len(row) + 1
            np.take(self._buffer, np.append(0, row), axis=0, out=buffer[:used], mode="clip")
            row = np.append(np.arange(1, len(row)), 0)
        end = used + len(keys)
        buffer[used:end], row[keys] = values[last], np.arange(used, end)
        times[keys], own_sources[keys] = moments[newer], sources[last]
        return LatestReadings(times, highest, own_sources, row, buffer, end)
