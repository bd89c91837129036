"""One destination's waiting messages, and its record of what it was told. The two are stored together."""

import threading
from collections import Counter
from concurrent.futures import Future

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.model.messages import Message
from fleetview_collector.store.db.database import Database, as_parameter, rows_of, scalar, transaction
from fleetview_core.util.errors import first_line
from fleetview_core.util.times import DAY, Micros

MOST_MESSAGES = 500
OLDEST = DAY
TRIES_IN_A_ROW = 3
# The writer may be what has failed, and the alert about that must still go out.
SAVE_SECONDS = 5


class Outbox:
    """Any thread may use it. It goes on in memory while the store fails, which is no time to fall silent."""

    def __init__(self, database: Database, cursor: Cursor, destination: str) -> None:
        self._database, self._name, self._lock = database, destination, threading.Lock()
        # What the destination has been told, as JSON.
        self.state: str = scalar(cursor, "SELECT memory FROM alert_memory WHERE destination = ?", [destination]) or "{}"
        self._stored_state = self.state
        self._saving: Future[None] | None = None
        cursor.execute(
            "SELECT message, position FROM alert_outbox WHERE destination = ? ORDER BY position", [destination]
        )
        rows = cursor.fetchall()
        # Replaced, never changed, so that it can be read without the lock.
        self.waiting = [msgspec.json.decode(message, type=Message) for message, _ in rows]
        self._stored, self._position = {one.id for one in self.waiting}, rows[-1][1] + 1 if rows else 0
        self.store_error: str | None = None

    def next(self, failures: Counter[str]) -> Message | None:
        """Each group in order. Neither a report nor a message that keeps failing, by its id, holds up the others."""
        heads, taken = [], set[str]()
        for message in self.waiting:
            if taken.isdisjoint(lanes := message.keys or [message.status]):
                heads.append(message)
            taken.update(lanes)
        return min(heads, key=lambda one: (failures[one.id] // TRIES_IN_A_ROW, one.report is not None), default=None)

    def add(self, messages: list[Message], state: str | None, now: Micros) -> int:
        """Returns how many old messages were given up."""
        with self._lock:
            everything = [*self.waiting, *messages]
            # An old resolution still closes a page.
            kept = [one for one in everything if now - one.created < OLDEST or one.status in ("resolved", "alerts")]
            kept = kept[-MOST_MESSAGES:]
            self.state = state or self.state
            self._store(kept)
            return len(everything) - len(kept)

    def remove(self, message: Message) -> None:
        with self._lock:
            self._store([one for one in self.waiting if one is not message])

    def _store(self, waiting: list[Message]) -> None:
        try:
            if self._saving is None or self._saving.done():
                if {one.id for one in waiting} != self._stored or self.state != self._stored_state:
                    self._saving = self._database.submit(self._write, waiting, self.state)
                    self._saving.result(SAVE_SECONDS)
                self.store_error = None
        except TimeoutError:
            self.store_error = "the database is slow to save them"
        except duckdb.Error as error:
            self.store_error = first_line(error)
        self.waiting = waiting

    def _write(self, cursor: Cursor, waiting: list[Message], state: str) -> None:
        ids = {one.id for one in waiting}
        added, removed = [one for one in waiting if one.id not in self._stored], self._stored - ids
        rows = [
            {
                "destination": self._name,
                "id": one.id,
                "position": position,
                "message": msgspec.json.encode(one).decode(),
            }
            for position, one in enumerate(added, self._position)
        ]
        with transaction(cursor):
            if removed:
                cursor.execute("DELETE FROM alert_outbox WHERE list_contains(?, id)", [sorted(removed)])
            if rows:
                cursor.execute(f"INSERT INTO alert_outbox BY NAME FROM {rows_of('alert_outbox')}", as_parameter(rows))
            if state != self._stored_state:
                cursor.execute("DELETE FROM alert_memory WHERE destination = ?", [self._name])
                cursor.execute("INSERT INTO alert_memory (destination, memory) VALUES (?, ?)", [self._name, state])
        self._stored, self._stored_state, self._position = ids, state, self._position + len(rows)


def forget_all_but(cursor: Cursor, destinations: list[str]) -> None:
    for table in ("alert_outbox", "alert_memory"):
        cursor.execute(f"DELETE FROM {table} WHERE NOT list_contains(?::VARCHAR[], destination)", [destinations])
