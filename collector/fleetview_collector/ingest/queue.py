"""Gathers the requests that are waiting into one commit, and answers each once that is durable."""

import asyncio
import time
from collections.abc import Callable

import duckdb

from fleetview_collector.ingest.writer import Writer
from fleetview_collector.model.batch import IngestBatch
from fleetview_collector.model.health import Health, Level, loop_key
from fleetview_core import schemas
from fleetview_core.util.errors import FleetviewError, first_line

# Requests that arrive within this many seconds of a commit share the next one.
COMMIT_EVERY = 0.3
MAX_WAITING_ROWS = 200_000
LONGEST_COMMIT_SECONDS = 300
# The name of its loop.
COMMIT = "commit"


class Busy(Exception):
    """More is waiting to be written than the collector will hold."""


class NotStored(Exception):
    """The commit failed. Sending the same data again is safe."""


_Waiting = tuple[list[IngestBatch], "asyncio.Future[schemas.Imported]"]


class IngestQueue:
    """It belongs to the event loop."""

    def __init__(self, writer: Writer, health: Health, on_events: Callable[[], None]) -> None:
        """`on_events` is called after each commit of new driver events."""
        self._writer, self._health, self._on_events = writer, health, on_events
        self._waiting: list[_Waiting] = []
        self._waiting_rows, self._has_waiting = 0, asyncio.Event()

    async def put(self, batches: list[IngestBatch]) -> schemas.Imported:
        """Returns once the batches are durable, with how much the commit held that was new."""
        if death := self._health.get(loop_key(COMMIT)):
            raise NotStored(death)
        rows = sum(batch.size for batch in batches)
        if self._waiting_rows and self._waiting_rows + rows > MAX_WAITING_ROWS:
            raise Busy
        done: asyncio.Future[schemas.Imported] = asyncio.get_running_loop().create_future()
        self._waiting.append((batches, done))
        self._waiting_rows += rows
        self._has_waiting.set()
        return await done

    async def run_forever(self) -> None:
        while True:
            await self._has_waiting.wait()
            self._has_waiting.clear()
            started, waiting, self._waiting = time.monotonic(), self._waiting, []
            # An import is told how much of it was new, so it commits alone.
            live = [entry for entry in waiting if not entry[0][0].imported]
            for group in filter(None, (live, *([entry] for entry in waiting if entry[0][0].imported))):
                with self._health.deadline("A commit", LONGEST_COMMIT_SECONDS, Level.STUCK):
                    await self._commit(group)
            self._waiting_rows -= sum(batch.size for batches, _ in waiting for batch in batches)
            # Pausing gathers a larger group, which is worth it only where there are many senders.
            if len(live) > 1:
                await asyncio.sleep(COMMIT_EVERY - (time.monotonic() - started))

    async def _commit(self, group: list[_Waiting]) -> None:
        try:
            new = await asyncio.wrap_future(self._writer.submit([batch for request, _ in group for batch in request]))
        except FleetviewError as refusal:
            # Raised only for imports, which commit alone.
            _answer(group, refusal)
        except Exception as error:
            if len(group) > 1 and not isinstance(error, duckdb.OperationalError | duckdb.FatalException | OSError):
                # One request's data must not keep the others out.
                for entry in group:
                    await self._commit([entry])
                return
            self._health.failed(COMMIT, "Cannot store data:", error, Level.FAULT)
            _answer(group, NotStored(first_line(error)))
        else:
            self._health.report(COMMIT, None)
            if new["events"]:
                self._on_events()
            _answer(group, new)


def _answer(group: list[_Waiting], outcome: schemas.Imported | Exception) -> None:
    """A sender that has given up is not told, though its data is stored."""
    for done in (done for _, done in group if not done.cancelled()):
        if isinstance(outcome, Exception):
            done.set_exception(outcome)
        else:
            done.set_result(outcome)
