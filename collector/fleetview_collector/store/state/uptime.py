"""Records when the collector was listening, so that its own downtime is not held against hosts."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.periods import Period
from fleetview_collector.store.db.database import Database, replace_rows, transaction
from fleetview_core.util.times import SECOND, Micros

_SAVE_EVERY = 10 * SECOND
# Ticks further apart than this mean that the machine slept or the process was stopped.
_LONGEST_TICK = 30 * SECOND


class Uptime:
    def __init__(self, database: Database, now: Micros) -> None:
        self._database = database
        with database.cursor() as cursor:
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
        self._database.write(_save, self.since, self._until)
        self._saved = self._until


def _save(cursor: Cursor, since: Micros, until: Micros) -> None:
    with transaction(cursor):
        replace_rows(cursor, "uptime", "since", [{"since": since, "until": until}])
