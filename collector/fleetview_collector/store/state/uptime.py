"""Records when the collector was listening, so that its own downtime is not held against hosts."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.periods import Period
from fleetview_collector.store.db.database import replace_rows, transaction
from fleetview_core.util.times import SECOND, Micros

_SAVE_EVERY = 10 * SECOND
# Ticks further apart than this mean that the machine slept or the process was stopped.
_LONGEST_TICK = 30 * SECOND


class Uptime:
    def __init__(self, cursor: Cursor, now: Micros) -> None:
        self._cursor = cursor
        self._earlier: list[Period] = cursor.execute("SELECT since, until FROM uptime").fetchall()
        self.since = self._until = self._saved = now

    @property
    def periods(self) -> list[Period]:
        return [*self._earlier, (self.since, self._until)]

    def tick(self, now: Micros) -> None:
        if not 0 <= now - self._until <= _LONGEST_TICK:
            self.save()
            self._earlier.append((self.since, self._until))
            self.since = now
        self._until = now
        if now - self._saved >= _SAVE_EVERY:
            self.save()

    def save(self) -> None:
        with transaction(self._cursor):
            replace_rows(self._cursor, "uptime", "since", [{"since": self.since, "until": self._until}])
        self._saved = self._until
