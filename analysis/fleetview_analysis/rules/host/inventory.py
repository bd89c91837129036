"""Remembers which GPUs a host should have, and finds those that are missing."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fleetview_analysis.model import periods
from fleetview_analysis.model.faults import Fault
from fleetview_analysis.model.history import History, StateRun
from fleetview_analysis.model.periods import Period
from fleetview_core.catalog import causes
from fleetview_core.catalog.causes import Confidence
from fleetview_core.catalog.components import GPU, THE_HOST, Component
from fleetview_core.catalog.nvml_codes import DriverState
from fleetview_core.model.facts import longest_gap
from fleetview_core.util.times import FOREVER, SECOND, Micros, to_iso

# Recordings are often stitched together or torn at the end, and tick fast.
_SHORTEST_RECORDED_ABSENCE = 30 * SECOND


@dataclass
class _Run:
    """A GPU's unbroken readings."""

    gpu: str
    first: Micros
    last: Micros
    interval: Micros
    next_first: Micros | None = None
    replaced: Micros | None = None


class ExpectedInventory:
    """A GPU is expected from its first reading until a newcomer takes its place, or its host leaves the fleet."""

    def __init__(self, history: History, absences: list[Period]) -> None:
        self._history = history
        self._runs = _runs(history.spans)
        self.expected: dict[str, _Run] = {}
        self.tenures: defaultdict[str, list[Period]] = defaultdict(list)
        # Latest first: when the host left, or one GPU did.
        departures = [(start, THE_HOST) for start, _ in absences]
        departures += [(at, gone) for at, gone in history.declared.departures if gone != THE_HOST]
        departures.sort(key=lambda departure: -departure[0])
        for run in self._runs:
            while departures and departures[-1][0] <= run.first:
                self._depart(*departures.pop())
            if run.gpu not in self.expected:
                if gone := self._replaced_by(run):
                    self._retire([gone.gpu], run.first)
                self.tenures[run.gpu].append((run.first, FOREVER))
            self.expected[run.gpu] = run
        while departures:
            self._depart(*departures.pop())

    def during(self, start: Micros, end: Micros) -> list[str]:
        return [gpu for gpu, tenures in self.tenures.items() if periods.within(tenures, start, max(end, start + 1))]

    def unread(self) -> list[str]:
        """Without a driver, a host's GPUs are known from the PCI bus alone."""
        return [] if self.tenures else [gpu.id for gpu in self._history.gpus]

    def replaced_at(self, gpu: str, after: Micros) -> Micros | None:
        return next((run.replaced for run in self._runs if run.gpu == gpu and (run.replaced or 0) > after), None)

    def missing(self) -> Iterator[Fault]:
        for run in self._runs:
            closed = run.replaced or run.next_first
            start, end = run.last + run.interval, closed or FOREVER
            absent = periods.split([(start, end)], self._listed)[0] if start < end else []
            if self._shows_a_loss(run, absent):
                yield self._fault(run, absent[0][0], closed)
            elif closed is None and periods.length(absent) > run.interval // 2:
                self._history.look_again()

    def short_of_declared(self, accounted_for: int) -> Iterator[Fault]:
        """The GPUs that the settings promise and the host has never shown, less those already known to be lost."""
        declared = self._history.declared.gpus
        if not declared or not self._listed:
            return
        opened, interval = self._listed[0][0], self._history.spans[-1].interval
        shown_from = sorted({start for tenures in self.tenures.values() for start, _ in tenures})
        counts = [(at, len(self.during(at, at))) for at in shown_from]
        for number in range(1, declared - accounted_for + 1):
            closed = next((at for at, count in counts if count >= number), None)
            if periods.length(periods.within(self._listed, opened, closed or FOREVER)) < longest_gap(interval):
                if closed is None:
                    self._history.look_again()
                continue
            shown = max((count for _, count in counts if count < number), default=0)
            summary = f"the host shows {shown} of the {declared} GPUs that its pool's settings declare"
            yield Fault(
                causes.GPU_LOST, GPU(unseen_gpu(number)), opened, closed, summary, [summary[0].upper() + summary[1:]]
            )

    @cached_property
    def _listed(self) -> list[Period]:
        """When the driver was listing its GPUs; without a heartbeat, when any GPU reported."""
        heartbeats = self._heartbeats
        listings = [span for span in heartbeats if span.signals.get("driver_state") == DriverState.OK]
        return periods.union(map(_covered, listings if heartbeats else self._runs))

    def _depart(self, at: Micros, gone: Component) -> None:
        leaving = (gpu for gpu, run in self.expected.items() if gone in (THE_HOST, GPU(gpu)) and run.last <= at)
        self._retire(list(leaving), at)

    def _retire(self, gpus: list[str], at: Micros) -> None:
        for gpu in gpus:
            self.expected.pop(gpu).replaced = at
            self.tenures[gpu][-1] = (self.tenures[gpu][-1][0], at)

    def _fault(self, run: _Run, opened: Micros, closed: Micros | None) -> Fault:
        present = sum(other.first <= opened + other.interval and other.last >= opened for other in self._runs)
        gone = sum(
            other.last < opened < (other.replaced or other.next_first or FOREVER) - other.interval
            for other in self._runs
        )
        return Fault(
            causes.GPU_LOST,
            GPU(run.gpu),
            opened,
            closed,
            f"missing; the host shows {present} of its {present + max(gone, 1)} GPUs",
            [f"Last reading of {run.gpu}: {to_iso(run.last)[:19]}Z"],
            confidence=Confidence.CONFIRMED if self._heartbeats else Confidence.LIKELY,
        )

    def _replaced_by(self, newcomer: _Run) -> _Run | None:
        soon = newcomer.first + longest_gap(newcomer.interval)
        absent = [
            run
            for run in self.expected.values()
            if run.last < newcomer.first - newcomer.interval // 2 and (run.next_first or FOREVER) > soon
        ]
        slot = self._history.gpu(newcomer.gpu).pci
        same_slot = [run for run in absent if slot and self._history.gpu(run.gpu).pci == slot]
        return next(iter(same_slot or self._replaced_in_another_slot(absent)), None)

    @property
    def _heartbeats(self) -> list[StateRun]:
        return self._history.heartbeats

    def _replaced_in_another_slot(self, absent: list[_Run]) -> list[_Run]:
        return absent

    def _shows_a_loss(self, run: _Run, absent: list[Period]) -> bool:
        return periods.length(absent) >= longest_gap(run.interval)


class RecordedInventory(ExpectedInventory):
    """Each file of a host may have been asked for other GPUs, and none says that it lists them all."""

    def unread(self) -> list[str]:
        return [gpu.id for gpu in self._history.gpus if gpu.id not in self._history.spans_by_gpu]

    @property
    def _heartbeats(self) -> list[StateRun]:
        return []

    def _replaced_in_another_slot(self, absent: list[_Run]) -> list[_Run]:
        return []

    def _shows_a_loss(self, run: _Run, absent: list[Period]) -> bool:
        in_same_file = [period for period in absent[:1] if period[0] == run.last + run.interval]
        return periods.length(in_same_file) >= max(longest_gap(run.interval), _SHORTEST_RECORDED_ABSENCE)


def unseen_gpu(number: int) -> str:
    """Stands for a declared GPU of which nothing is known."""
    return f"unseen-{number}"


def _covered(span: StateRun | _Run) -> Period:
    return span.first, span.last + span.interval


def _runs(spans: list[StateRun]) -> list[_Run]:
    by_gpu: defaultdict[str, list[_Run]] = defaultdict(list)
    for span in spans:
        if span.component == THE_HOST:
            continue
        runs = by_gpu[span.component.id]
        if runs and span.first - runs[-1].last <= longest_gap(max(span.interval, runs[-1].interval)):
            runs[-1].last, runs[-1].interval = span.last, span.interval
            continue
        if runs:
            runs[-1].next_first = span.first
        runs.append(_Run(span.component.id, span.first, span.last, span.interval))
    return sorted((run for runs in by_gpu.values() for run in runs), key=lambda run: run.first)
