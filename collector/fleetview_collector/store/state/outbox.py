"""One destination's waiting messages, and its memory of what it was told. The two are stored together."""

import threading
from collections import Counter

import duckdb
import msgspec
from duckdb import DuckDBPyConnection as Cursor
from msgspec import Struct

from fleetview_collector.alerting.groups import AlertGroup
from fleetview_collector.alerting.sent_alerts import SentAlert
from fleetview_collector.model.messages import Message
from fleetview_collector.store.db.database import as_parameter, rows_of, scalar, transaction
from fleetview_core.util.errors import first_line
from fleetview_core.util.times import DAY, Micros

MOST_MESSAGES = 500
OLDEST = DAY
TRIES_IN_A_ROW = 3


class DestinationState(Struct):
    threads: list[AlertGroup] = []
    firing: dict[str, SentAlert] = {}
    # By schedule: the id of the last report that was dealt with.
    reports: dict[str, str] = {}


class Outbox:
    """Any thread may use it. It goes on in memory while the store fails, which is no time to fall silent."""

    def __init__(self, cursor: Cursor, destination: str) -> None:
        self._cursor, self._name, self._lock = cursor, destination, threading.Lock()
        self._memory: str = (
            scalar(cursor, "SELECT memory FROM alert_memory WHERE destination = ?", [destination]) or "{}"
        )
        self._stored_memory = self._memory
        cursor.execute(
            "SELECT message, position FROM alert_outbox WHERE destination = ? ORDER BY position", [destination]
        )
        rows = cursor.fetchall()
        # Replaced, never changed, so that it can be read without the lock.
        self.waiting = [msgspec.json.decode(message, type=Message) for message, _ in rows]
        self._stored, self._position = {one.id for one in self.waiting}, rows[-1][1] + 1 if rows else 0
        self.store_error: str | None = None

    def memory(self) -> DestinationState:
        return msgspec.json.decode(self._memory, type=DestinationState)

    def next(self, failures: Counter[str]) -> Message | None:
        """Each thread in order. Neither a report nor a message that keeps failing, by its id, holds up the others."""
        heads, taken = [], set[str]()
        for message in self.waiting:
            if taken.isdisjoint(lanes := message.keys or [message.status]):
                heads.append(message)
            taken.update(lanes)
        return min(heads, key=lambda one: (failures[one.id] // TRIES_IN_A_ROW, one.report is not None), default=None)

    def add(self, messages: list[Message], memory: DestinationState | None, now: Micros) -> int:
        """Returns how many old messages were given up."""
        with self._lock:
            everything = [*self.waiting, *messages]
            # An old resolution still closes a page.
            kept = [one for one in everything if now - one.created < OLDEST or one.status in ("resolved", "alerts")]
            kept = kept[-MOST_MESSAGES:]
            self._memory = msgspec.json.encode(memory).decode() if memory else self._memory
            self._store(kept)
            return len(everything) - len(kept)

    def remove(self, message: Message) -> None:
        with self._lock:
            self._store([one for one in self.waiting if one is not message])

    def _store(self, waiting: list[Message]) -> None:
        ids = {one.id for one in waiting}
        try:
            if ids != self._stored or self._memory != self._stored_memory:
                self._write([one for one in waiting if one.id not in self._stored], self._stored - ids)
                self._stored, self._stored_memory = ids, self._memory
            self.store_error = None
        except duckdb.Error as error:
            self.store_error = first_line(error)
        self.waiting = waiting

    def _write(self, added: list[Message], removed: set[str]) -> None:
        rows = [
            {
                "destination": self._name,
                "id": one.id,
                "position": position,
                "message": msgspec.json.encode(one).decode(),
            }
            for position, one in enumerate(added, self._position)
        ]
        with transaction(cursor := self._cursor):
            if removed:
                cursor.execute("DELETE FROM alert_outbox WHERE list_contains(?, id)", [sorted(removed)])
            if rows:
                cursor.execute(f"INSERT INTO alert_outbox BY NAME FROM {rows_of('alert_outbox')}", as_parameter(rows))
            if self._memory != self._stored_memory:
                cursor.execute("DELETE FROM alert_memory WHERE destination = ?", [self._name])
                cursor.execute(
                    "INSERT INTO alert_memory (destination, memory) VALUES (?, ?)", [self._name, self._memory]
                )
        self._position += len(rows)


def forget_all_but(cursor: Cursor, destinations: list[str]) -> None:
    for table in ("alert_outbox", "alert_memory"):
        cursor.execute(f"DELETE FROM {table} WHERE NOT list_contains(?::VARCHAR[], destination)", [destinations])
