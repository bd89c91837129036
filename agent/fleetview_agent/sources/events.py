"""Turns kernel lines and NVML's Xids into events. The first of a kind is sent at once, and its repeats as a count."""

import math
from collections import deque
from typing import NamedTuple

from fleetview_core.catalog.events import EventKind
from fleetview_core.catalog.xids import details
from fleetview_core.model.facts import DriverEvent, stable_id
from fleetview_core.parsers.kernel import repeats
from fleetview_core.parsers.kernel.messages import Message
from fleetview_core.util.times import SECOND, Micros

# The kernel's line says more, so NVML's report waits this many seconds for it.
WAIT_FOR_KERNEL = 0.4
# The two report one Xid within this time of each other.
SAME_XID: Micros = 5 * SECOND
# A line this soon after one like it is a repeat.
REPEAT: Micros = 10 * SECOND
# Repeats are held for this many seconds. The wait doubles while they keep coming.
FIRST_HOLD, LONGEST_HOLD = 1.0, 8.0

_Xid = tuple[str | None, int | None]


class Line(NamedTuple):
    """One message of the driver's."""

    id: str
    at: Micros
    message: Message
    gpu: str | None = None
    source: str = "kernel"


class EventMerger:
    """`now` is the caller's monotonic seconds."""

    def __init__(self) -> None:
        self._ready: list[DriverEvent] = []
        self._held: dict[object, DriverEvent] = {}
        self._last_seen: dict[object, Micros] = {}
        self._from_nvml: deque[tuple[float, Line]] = deque()
        self._kernel_logged: dict[_Xid, Micros] = {}
        self._sent_for_nvml: dict[_Xid, Line] = {}
        self._hold = FIRST_HOLD
        self._release_at = math.inf
        self._released = 0.0

    @property
    def holds_nothing(self) -> bool:
        return not self._held

    @property
    def due(self) -> float:
        """When `take` next has something to do."""
        return min(self._release_at, self._from_nvml[0][0] if self._from_nvml else math.inf)

    def add_kernel_line(self, line: Line, now: float) -> None:
        if line.message.kind == EventKind.XID:
            xid = (line.message.pci, line.message.code)
            self._kernel_logged[xid] = line.at
            sent = self._sent_for_nvml.pop(xid, None)
            if sent and abs(line.at - sent.at) <= SAME_XID:
                # Under the same id, it takes that event's place.
                self._ready.append(_event(line._replace(id=sent.id)))
                return
        self._merge(line, now)

    def add_nvml_xid(self, code: int, gpu: str | None, pci: str | None, at: Micros, now: float) -> None:
        message = Message(EventKind.XID, f"Xid {code}, reported by NVML", code, pci)
        self._from_nvml.append(
            (now + WAIT_FOR_KERNEL, Line(stable_id(gpu, code, at, len(self._from_nvml)), at, message, gpu, "nvml"))
        )

    def take(self, now: float, everything: bool = False) -> list[DriverEvent]:
        while self._from_nvml and (everything or self._from_nvml[0][0] <= now):
            line = self._from_nvml.popleft()[1]
            xid = (line.message.pci, line.message.code)
            if line.at - self._kernel_logged.get(xid, 0) > SAME_XID and self._merge(line, now):
                self._sent_for_nvml[xid] = line
        if everything or now >= self._release_at:
            self._ready += self._held.values()
            self._held, self._release_at, self._released = {}, math.inf, now
        ready, self._ready = self._ready, []
        if ready:
            oldest = max(event.last for event in ready) - REPEAT
            self._last_seen = {key: at for key, at in self._last_seen.items() if at >= oldest}
        return ready

    def _merge(self, line: Line, now: float) -> bool:
        """Whether the line is an event of its own."""
        message, parsed = line.message, details(line.message.text)
        meaning = repeats.meaning(message.kind, message.text, parsed)
        key = (message.kind, message.code, message.pci or line.gpu, line.source, parsed.pid, meaning)
        merges = repeats.is_countable(message.kind, message.code)
        is_repeat = merges and (message.is_detail or abs(line.at - self._last_seen.get(key, 0)) <= REPEAT)
        self._last_seen[key] = line.at
        held = self._held.get(key)
        if held and line.at - held.at > REPEAT:
            self._ready.append(self._held.pop(key))
            held = None
        if not is_repeat:
            self._ready.append(_event(line))
        elif held:
            held.count, held.last = held.count + 1, max(held.last, line.at)
        else:
            self._held[key] = _event(line)
            if self._release_at == math.inf:
                self._hold = min(2 * self._hold, LONGEST_HOLD) if now - self._released < FIRST_HOLD else FIRST_HOLD
                self._release_at = now + self._hold
        return not is_repeat


def _event(line: Line) -> DriverEvent:
    message = line.message
    return DriverEvent(
        line.id, line.at, line.at, message.kind, message.text, message.code, message.pci, line.gpu, 1, line.source
    )
