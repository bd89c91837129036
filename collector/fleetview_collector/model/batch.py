"""One host's data on its way into the store, from OTLP or from a file."""

from collections.abc import Container
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fleetview_core.catalog.components import other_kinds
from fleetview_core.catalog.metrics import METRICS
from fleetview_core.model.facts import (
    IMPORTED,
    MAX_GPUS_PER_HOST,
    MAX_MESSAGE_LENGTH,
    MAX_NAME_LENGTH,
    NO_GPU,
    HostFacts,
)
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
    # The readings of its GPUs and of the host itself are in `rows`.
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
        facts = self.facts
        others = len(facts.events) + len(facts.snapshots) + len(facts.component_readings)
        return 1 + others + (len(self.rows.times) if self.rows else 0)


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
    return IngestBatch(facts, take_rows(facts), True, fingerprint, retime)


def take_rows(facts: HostFacts) -> Rows | None:
    """Removes the readings from the facts."""
    readings, facts.readings = facts.readings, []
    gpus = {gpu: position for position, gpu in enumerate(dict.fromkeys(reading.gpu for reading in readings))}
    values = np.full((len(readings), len(METRICS)), np.nan)
    for row, reading in enumerate(readings):
        for key, value in reading.values.items():
            values[row, COLUMN[key]] = value
    gpu_index = np.array([gpus[reading.gpu] for reading in readings], np.int64)
    return Rows(tuple(gpus), gpu_index, np.array([one.at for one in readings], np.int64), values) if gpus else None


def _check_values(values: dict[str, int], known: Container[str]) -> None:
    for key, value in values.items():
        if key not in known or abs(value) >= LARGEST_VALUE:
            raise FleetviewError(f"This collector cannot store {key} = {value}. Is it an older release?")


def _check_import(facts: HostFacts, now: Micros) -> None:
    if not 0 < len(facts.host) <= MAX_NAME_LENGTH:
        raise FleetviewError(f"A host name has 1 to {MAX_NAME_LENGTH} characters.")
    gpus = {gpu.id for gpu in facts.gpus} | {reading.gpu for reading in facts.readings}
    ids = {name for one in facts.component_readings for name in (one.component.id, *one.serves)}
    names = [facts.pool, *gpus, *ids, *(name for gpu in facts.gpus for name in (gpu.model, gpu.serial))]
    if long := next((name for name in names if name and len(name) > MAX_NAME_LENGTH), None):
        raise FleetviewError(f"The name that starts {long[:40]!r} is longer than {MAX_NAME_LENGTH} characters.")
    if len(gpus - {NO_GPU}) > MAX_GPUS_PER_HOST:
        raise FleetviewError(f"It has more than {MAX_GPUS_PER_HOST:,} GPUs on one host. Is the index column right?")
    if not SHORTEST_INTERVAL <= facts.interval <= LONGEST_INTERVAL:
        raise FleetviewError("Its interval is not between 0.01 s and a day.")
    moments = [
        fact.at for group in (facts.readings, facts.component_readings, facts.events, facts.snapshots) for fact in group
    ]
    moments += [event.last for event in facts.events]
    if moments and not 0 < min(moments) <= max(moments) <= now + MAX_CLOCK_LEAD:
        raise FleetviewError("It has times before 1970 or over a day ahead. Check --year, --boot-time and --start.")
    keys = {kind.name: {metric.key for metric in kind.metrics} for kind in other_kinds()}
    for reading in facts.readings:
        _check_values(reading.values, COLUMN)
    for one in facts.component_readings:
        if one.component.kind not in keys:
            raise FleetviewError(f"This collector cannot store a {one.component.kind[:40]!r}. Is it an older release?")
        _check_values(one.values, keys[one.component.kind])
    for event in facts.events:
        event.message, event.source = event.message[:MAX_MESSAGE_LENGTH], IMPORTED
