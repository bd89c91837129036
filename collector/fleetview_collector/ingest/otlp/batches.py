"""Decodes the usual requests many at a time: one whole reading each, in a known layout, with nothing to reject.

Each array operation has a fixed cost, and lets another thread take the interpreter. A batch pays both once.
"""

import asyncio
from collections import defaultdict

import numpy as np

from fleetview_collector.ingest.otlp import plans, protobuf
from fleetview_collector.ingest.otlp.layouts import LayoutCache
from fleetview_collector.model.batch import IngestBatch
from fleetview_collector.model.clock import Clock
from fleetview_core.util.times import Micros

# Small enough to stay in the processor's cache.
REQUESTS_AT_ONCE = 24
_TAG_AND_LENGTH_BYTES = 5


def decode(bodies: list[bytes], cache: LayoutCache, now: Micros) -> list[IngestBatch | None]:
    """None for each one that is not usual."""
    found: list[IngestBatch | None] = [None] * len(bodies)
    alike = defaultdict(list)
    for number, body in enumerate(bodies):
        alike[len(body), body[:_TAG_AND_LENGTH_BYTES]].append(number)
    for numbers in alike.values():
        start = protobuf.only_resource(bodies[numbers[0]])
        if start is None or len(numbers) == 1:
            continue
        messages = np.frombuffer(b"".join([bodies[n] for n in numbers]), np.uint8).reshape(len(numbers), -1)[:, start:]
        for rows, known, nanoseconds, raw in cache.lookup_all(messages):
            for row, batch in zip(rows, plans.fill_all(known, nanoseconds, raw, now), strict=True):
                found[numbers[row]] = batch
    return found


class Batcher:
    """Gathers the requests of one turn of the event loop."""

    def __init__(self, cache: LayoutCache, clock: Clock) -> None:
        self._clock = clock
        self._cache = cache
        self._waiting: list[tuple[bytes, asyncio.Future[IngestBatch | None]]] = []

    def decode(self, body: bytes) -> "asyncio.Future[IngestBatch | None]":
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._decode_waiting)
        done: asyncio.Future[IngestBatch | None] = loop.create_future()
        self._waiting.append((body, done))
        if len(self._waiting) >= REQUESTS_AT_ONCE:
            self._decode_waiting()
        return done

    def _decode_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        found: list[IngestBatch | None] = [None] * len(waiting)
        try:
            found = decode([body for body, _ in waiting], self._cache, self._clock())
        finally:
            for (_, done), batch in zip(waiting, found, strict=True):
                if not done.cancelled():
                    done.set_result(batch)
