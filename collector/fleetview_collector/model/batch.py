"""One host's data on its way into the store, from OTLP or from a file."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fleetview_core.catalog.metrics import HOST, METRICS
from fleetview_core.model.facts import IMPORTED, MAX_GPUS_PER_HOST, MAX_MESSAGE_LENGTH, MAX_NAME_LENGTH, HostFacts
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import DAY, HOUR, SECOND, Micros

Integers = NDArray[np.int64]
# Stored values are integers. They travel as floats so that NaN can mean "no value".
Floats = NDArray[np.float64]

COLUMN = {metric.key: position for position, metric in enumerate(METRICS)}
LARGEST_VALUE = 2**53
MAX_CLOCK_LEAD = DAY
SHORTEST_INTERVAL, LONGEST_INTERVAL = SECOND // 100, 24 * HOUR


@dataclass(slots=True)
class Rows:
    """Row i is the reading of `gpus[gpu_index[i]]` at `times[i]`, with a column for each metric."""

    gpus: tuple[str, ...]
    gpu_index: Integers
    times: Integers
    values: Floats


@dataclass(slots=True)
class IngestBatch:
    # Its readings are in `rows`.
    facts: HostFacts
    rows: Rows | None = None
    imported: bool = False
    # Of imported content: the same content is never stored twice, even if it was dated differently.
    fingerprint: str | None = None
    # The operator has said when these events happened, so that stored copies move to the new times.
    retime: bool = False
    # Sent with a token that is good for this one host, so what it says of any other is not believed.
    own_token: bool = False

    @property
    def size(self) -> int:
        return 1 + len(self.facts.events) + len(self.facts.snapshots) + (len(self.rows.times) if self.rows else 0)


@dataclass
class Rejections:
    """What a request held that will not be stored, by reason."""

    counts: dict[str, int] = field(default_factory=dict)

    # By reason, where they are known.
    hosts: dict[str, set[str]] = field(default_factory=dict)

    def add(self, reason: str, count: int = 1, host: str | None = None) -> None:
        if count:
            self.counts[reason] = self.counts.get(reason, 0) + count
            self.hosts.setdefault(reason, set()).update([host] if host else ())

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def message(self) -> str:
        reasons = [f"{reason} ({count})" for reason, count in self.counts.items()]
        return "; ".join(reasons[:10] + ([f"and {len(reasons) - 10} more"] if len(reasons) > 10 else []))


def same_reading_within(interval: Micros) -> Micros:
    return interval // 4


def from_import(facts: HostFacts, fingerprint: str | None, retime: bool, now: Micros) -> IngestBatch:
    _check_import(facts, now)
    gpus = tuple(dict.fromkeys(reading.gpu for reading in facts.readings))
    index = {gpu: position for position, gpu in enumerate(gpus)}
    values = np.full((len(facts.readings), len(METRICS)), np.nan)
    for row, reading in enumerate(facts.readings):
        for key, value in reading.values.items():
            if key not in COLUMN or abs(value) >= LARGEST_VALUE:
                raise FleetviewError(f"This collector cannot store {key} = {value}. Is it an older release?")
            values[row, COLUMN[key]] = value
    gpu_index = np.array([index[reading.gpu] for reading in facts.readings], np.int64)
    times = np.array([reading.at for reading in facts.readings], np.int64)
    facts.readings = []
    return IngestBatch(facts, Rows(gpus, gpu_index, times, values) if gpus else None, True, fingerprint, retime)


def _check_import(facts: HostFacts, now: Micros) -> None:
    if not 0 < len(facts.host) <= MAX_NAME_LENGTH:
        raise FleetviewError(f"A host name has 1 to {MAX_NAME_LENGTH} characters.")
    gpus = {gpu.id for gpu in facts.gpus} | {reading.gpu for reading in facts.readings}
    names = [facts.pool, *gpus, *(name for gpu in facts.gpus for name in (gpu.model, gpu.serial))]
    if long := next((name for name in names if name and len(name) > MAX_NAME_LENGTH), None):
        raise FleetviewError(f"The name that starts {long[:40]!r} is longer than {MAX_NAME_LENGTH} characters.")
    if len(gpus - {HOST}) > MAX_GPUS_PER_HOST:
        raise FleetviewError(f"It has more than {MAX_GPUS_PER_HOST:,} GPUs on one host. Is the index column right?")
    if not SHORTEST_INTERVAL <= facts.interval <= LONGEST_INTERVAL:
        raise FleetviewError("Its interval is not between 0.01 s and a day.")
    moments = [fact.at for group in (facts.readings, facts.events, facts.snapshots) for fact in group]
    moments += [event.last for event in facts.events]
    if moments and not 0 < min(moments) <= max(moments) <= now + MAX_CLOCK_LEAD:
        raise FleetviewError("It has times before 1970 or over a day ahead. Check --year, --boot-time and --start.")
    for event in facts.events:
        event.message, event.source = event.message[:MAX_MESSAGE_LENGTH], IMPORTED
