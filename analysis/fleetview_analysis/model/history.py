"""A host's past, cut down to what the rules read."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fleetview_analysis.model.configuration import Setting
from fleetview_analysis.model.periods import Period
from fleetview_core.catalog.metrics import HOST, METRICS, Use, keys_for
from fleetview_core.catalog.nvml_codes import HW_SLOWDOWN_BITS, POWER_SAVING_STATE, DriverState
from fleetview_core.model.facts import DriverEvent, Gpu, HostFacts, Reading, Snapshot, Topic, longest_gap
from fleetview_core.model.software import CudaReport, report_of
from fleetview_core.util.times import FOREVER, Micros

SIGNALS = keys_for(Use.SIGNAL, METRICS)
HIGH_WATER_SIGNALS = keys_for(Use.HIGH_WATER, METRICS)
AT_FIRST = keys_for(Use.EVIDENCE, METRICS)


@dataclass(slots=True)
class StateRun:
    """Consecutive readings of one GPU, or of the host's heartbeat, whose signals are all equal."""

    gpu: str
    first: Micros
    last: Micros
    interval: Micros
    signals: Mapping[str, int]
    # The energy counter fell back before it: the GPU was reset or the driver reloaded.
    restarted: bool = False
    imported: bool = False
    # The highest signals of the GPU's earlier spans, where those are left out of the history.
    best_before: Mapping[str, int] | None = None
    at_first: Mapping[str, int] = field(default_factory=dict)

    @property
    def answered(self) -> bool:
        return not self.signals.get("nvml_error")


class ManualResolution(NamedTuple):
    """An operator's word that an incident's logged faults were over."""

    at: Micros
    cause: str
    gpus: frozenset[str | None]
    # When its first and its last fault began.
    began: Period


@dataclass(frozen=True)
class Declared:
    """What the operator has said of a host."""

    gpus: int = 0
    # When it was first expected, if that was before any reading.
    since: Micros | None = None
    # In an autoscaled pool: silent for this long, it has left.
    expires_after: Micros | None = None
    maintenance: tuple[Period, ...] = ()
    mended: tuple[ManualResolution, ...] = ()
    # When a GPU, or with None the whole host, was said to be gone. Its next reading brings it back.
    forgotten: tuple[tuple[Micros, str | None], ...] = ()


@dataclass
class History:
    """`spans`, `events` and `snapshots` are oldest first."""

    host: str
    gpus: list[Gpu] = field(default_factory=list)
    spans: list[StateRun] = field(default_factory=list)
    events: list[DriverEvent] = field(default_factory=list)
    # Known from files alone.
    imported: bool = False
    # Of the software topics.
    snapshots: list[Snapshot] = field(default_factory=list)
    # When a reading would have been noticed: the collector was up, or other hosts reported.
    watched: list[Period] = field(default_factory=list)
    # The time up to which the host is known to have sent nothing more.
    quiet_until: Micros | None = None
    declared: Declared = Declared()
    # The driver versions that it has run.
    drivers: list[Setting] = field(default_factory=list)
    # Set by the rules: more of the same readings can change their answer once they reach this time.
    look_again_at: Micros | None = None

    @classmethod
    def of(cls, facts: HostFacts, *, imported: bool) -> "History":
        spans = state_runs_of(facts.readings, facts.interval, imported)
        return cls(
            facts.host, facts.gpus, spans, sorted(facts.events, key=lambda event: event.at), imported, facts.snapshots
        )

    @cached_property
    def spans_by_gpu(self) -> dict[str, list[StateRun]]:
        grouped = defaultdict(list)
        for span in self.spans:
            if span.gpu != HOST:
                grouped[span.gpu].append(span)
        return dict(grouped)

    @cached_property
    def heartbeats(self) -> list[StateRun]:
        return [span for span in self.spans if span.gpu == HOST]

    @cached_property
    def latest(self) -> Micros:
        return max((fact.last for facts in (self.spans, self.events) for fact in facts), default=0)

    @cached_property
    def last_reading(self) -> Micros:
        return max((span.last for span in self.spans), default=0)

    @cached_property
    def paused(self) -> list[Period]:
        """When the agent was paused. A reboot between two paused heartbeats is part of it."""
        found: list[Period] = []
        was_paused = False
        for span, after in zip(self.heartbeats, [*self.heartbeats[1:], None], strict=False):
            is_paused = span.signals.get("driver_state") == DriverState.PAUSED
            gap = (after.first if after else self.quiet_until or 0) - span.last > longest_gap(span.interval)
            end = span.last + span.interval if gap else after.first if after else FOREVER
            if is_paused:
                found.append((found.pop()[0] if was_paused else span.first, end))
            was_paused = is_paused
        return found

    def gpu(self, gpu_id: str) -> Gpu:
        return self._gpus_by_id.get(gpu_id) or Gpu(gpu_id)

    @cached_property
    def _gpus_by_id(self) -> dict[str, Gpu]:
        return {gpu.id: gpu for gpu in self.gpus}

    @cached_property
    def high_water(self) -> dict[tuple[str | None, str], list[int]]:
        """By model and signal: the best that each such GPU has shown."""
        reached = defaultdict(list)
        for gpu, spans in self.spans_by_gpu.items():
            for key in HIGH_WATER_SIGNALS:
                best = max((spans[0].best_before or {}).get(key, 0), *(span.signals.get(key, 0) for span in spans))
                reached[self.gpu(gpu).model, key].append(best)
        return reached

    @cached_property
    def cuda_reports(self) -> list[tuple[Micros, CudaReport]]:
        return [(one.at, report_of(one.body, CudaReport)) for one in self.snapshots if one.topic == Topic.CUDA]

    def look_again(self, at: Micros = 0) -> None:
        """By default, at the next reading."""
        self.look_again_at = at if self.look_again_at is None else min(at, self.look_again_at)


def signals_of(values: Mapping[str, int]) -> dict[str, int]:
    signals = {key: values[key] for key in SIGNALS if key in values}
    if "clock_reasons" in signals:
        signals["clock_reasons"] &= HW_SLOWDOWN_BITS
    narrow = signals.get("pcie_width", 0) < signals.get("pcie_max_width", 16)
    if narrow and values.get("performance_state", 0) >= POWER_SAVING_STATE:
        signals.pop("pcie_width", None)
    return signals


def state_runs_of(readings: Iterable[Reading], interval: Micros, imported: bool = False) -> list[StateRun]:
    """The collector keeps the same spans up to date in SQL."""
    spans: list[StateRun] = []
    latest: dict[str, tuple[StateRun, int | None]] = {}
    for reading in sorted(readings, key=lambda reading: reading.at):
        signals, energy = signals_of(reading.values), reading.values.get("energy")
        span, energy_before = latest.get(reading.gpu, (None, None))
        restarted = energy is not None and energy_before is not None and energy < energy_before
        if span and not restarted and span.signals == signals and reading.at - span.last <= longest_gap(interval):
            span.last = reading.at
        else:
            span = StateRun(reading.gpu, reading.at, reading.at, interval, signals, restarted, imported)
            span.at_first = {key: reading.values[key] for key in AT_FIRST if key in reading.values}
            spans.append(span)
        latest[reading.gpu] = span, energy
    return spans
