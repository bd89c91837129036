"""What dcgm-exporters said before. A scrape holds states; events and configuration history are their changes."""

import statistics
import threading
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from fleetview_core.catalog.events import EventKind
from fleetview_core.model.facts import DriverEvent, Gpu, Snapshot, Topic, stable_id
from fleetview_core.util.times import DAY, HOUR, SECOND, Micros

EXPORTER_INTERVAL = 30 * SECOND
MAX_GPUS = 100_000
EVENT_SOURCE = "dcgm"


@dataclass(slots=True)
class PreviousScrape:
    """Of one GPU, or of the host itself."""

    first: Micros
    latest: Micros
    gaps: deque[Micros] = field(default_factory=lambda: deque(maxlen=5))
    described: Gpu | None = None
    xids: frozenset[int] | None = None
    xids_at: Micros = 0
    events: list[DriverEvent] = field(default_factory=list)
    stored: dict[Topic, Snapshot] = field(default_factory=dict)

    def note_reading(self, at: Micros) -> None:
        # A relay may split one scrape over several requests.
        if at - self.latest >= SECOND // 2:
            self.gaps.append(at - self.latest)
            self.latest = at

    def should_store(self, snapshot: Snapshot) -> bool:
        """True for a change, once an hour, and for a repeated batch, since the first may not have been stored."""
        before = self.stored.get(snapshot.topic)
        if before and snapshot.at < before.at:
            return True
        if before and before.body == snapshot.body and 0 < snapshot.at - before.at < HOUR:
            return False
        self.stored[snapshot.topic] = snapshot
        return True

    def xid_events(self, gpu: Gpu, codes: frozenset[int], at: Micros) -> list[DriverEvent]:
        """The gauge keeps the last code, however old. Newer exporters leave it out until there is one."""
        if codes and at >= self.xids_at:
            before = self.xids
            if before is None:
                before = frozenset() if at - self.first >= SECOND // 2 else codes
            self.xids, self.xids_at = codes, at
            new = [_event(gpu, code, at) for code in sorted(codes - before - {0})]
            self.events = [*self.events, *new][-8:]
        return [event for event in self.events if event.at == at and event.code in codes]


class PreviousScrapes:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._by_gpu: OrderedDict[tuple[str, str], PreviousScrape] = OrderedDict()

    def of(self, host: str, gpu: str, at: Micros) -> PreviousScrape:
        if (host, gpu) not in self._by_gpu:
            self._by_gpu[host, gpu] = PreviousScrape(at, at)
            if len(self._by_gpu) > MAX_GPUS:
                self._by_gpu.popitem(last=False)
        self._by_gpu.move_to_end((host, gpu))
        return self._by_gpu[host, gpu]


def usual_interval(gaps: list[Micros]) -> Micros:
    """The gaps are between readings of one GPU: different GPUs may be stamped moments apart."""
    if not gaps:
        return EXPORTER_INTERVAL
    return min(DAY, max(1, round(statistics.median_low(gaps) / SECOND)) * SECOND)


def _event(gpu: Gpu, code: int, at: Micros) -> DriverEvent:
    message = f"dcgm-exporter: the last Xid became {code}"
    identity = stable_id(EVENT_SOURCE, gpu.id, code, at)
    return DriverEvent(identity, at, at, EventKind.XID, message, code, gpu.pci, gpu.id, source=EVENT_SOURCE)
