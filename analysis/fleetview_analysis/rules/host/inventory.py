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
class _Presence:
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
        self._presences = _presences(history.runs)
        self.expected: dict[str, _Presence] = {}
        self.memberships: defaultdict[str, list[Period]] = defaultdict(list)
        # Latest first: when the host left, or one GPU did.
        departures = [(start, THE_HOST) for start, _ in absences]
        departures += [(at, gone) for at, gone in history.declared.departures if gone != THE_HOST]
        departures.sort(key=lambda departure: -departure[0])
        for presence in self._presences:
            while departures and departures[-1][0] <= presence.first:
                self._depart(*departures.pop())
            if presence.gpu not in self.expected:
                if gone := self._replaced_by(presence):
                    self._retire([gone.gpu], presence.first)
                self.memberships[presence.gpu].append((presence.first, FOREVER))
            self.expected[presence.gpu] = presence
        while departures:
            self._depart(*departures.pop())

    def during(self, start: Micros, end: Micros) -> list[str]:
        return [
            gpu
            for gpu, memberships in self.memberships.items()
            if periods.within(memberships, start, max(end, start + 1))
        ]

    def unread(self) -> list[str]:
        """Without a driver, a host's GPUs are known from the PCI bus alone."""
        return [] if self.memberships else [gpu.id for gpu in self._history.gpus]

    def replaced_at(self, gpu: str, after: Micros) -> Micros | None:
        return next(
            (
                presence.replaced
                for presence in self._presences
                if presence.gpu == gpu and (presence.replaced or 0) > after
            ),
            None,
        )

    def missing(self) -> Iterator[Fault]:
        for presence in self._presences:
            closed = presence.replaced or presence.next_first
            start, end = presence.last + presence.interval, closed or FOREVER
            absent = periods.split([(start, end)], self._listed)[0] if start < end else []
            if self._shows_a_loss(presence, absent):
                yield self._fault(presence, absent[0][0], closed)
            elif closed is None and periods.length(absent) > presence.interval // 2:
                self._history.look_again()

    def short_of_declared(self, accounted_for: int) -> Iterator[Fault]:
        """The GPUs that the settings promise and the host has never shown, less those already known to be lost."""
        declared = self._history.declared.gpus
        if not declared or not self._listed:
            return
        opened, interval = self._listed[0][0], self._history.runs[-1].interval
        shown_from = sorted({start for memberships in self.memberships.values() for start, _ in memberships})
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
        listings = [run for run in heartbeats if run.signals.get("driver_state") == DriverState.OK]
        return periods.union(map(_covered, listings if heartbeats else self._presences))

    def _depart(self, at: Micros, gone: Component) -> None:
        leaving = (
            gpu for gpu, presence in self.expected.items() if gone in (THE_HOST, GPU(gpu)) and presence.last <= at
        )
        self._retire(list(leaving), at)

    def _retire(self, gpus: list[str], at: Micros) -> None:
        for gpu in gpus:
            self.expected.pop(gpu).replaced = at
            self.memberships[gpu][-1] = (self.memberships[gpu][-1][0], at)

    def _fault(self, presence: _Presence, opened: Micros, closed: Micros | None) -> Fault:
        present = sum(other.first <= opened + other.interval and other.last >= opened for other in self._presences)
        gone = sum(
            other.last < opened < (other.replaced or other.next_first or FOREVER) - other.interval
            for other in self._presences
        )
        return Fault(
            causes.GPU_LOST,
            GPU(presence.gpu),
            opened,
            closed,
            f"missing; the host shows {present} of its {present + max(gone, 1)} GPUs",
            [f"Last reading of {presence.gpu}: {to_iso(presence.last)[:19]}Z"],
            confidence=Confidence.CONFIRMED if self._heartbeats else Confidence.LIKELY,
        )

    def _replaced_by(self, newcomer: _Presence) -> _Presence | None:
        soon = newcomer.first + longest_gap(newcomer.interval)
        absent = [
            presence
            for presence in self.expected.values()
            if presence.last < newcomer.first - newcomer.interval // 2 and (presence.next_first or FOREVER) > soon
        ]
        slot = self._history.gpu(newcomer.gpu).pci
        same_slot = [presence for presence in absent if slot and self._history.gpu(presence.gpu).pci == slot]
        return next(iter(same_slot or self._replaced_in_another_slot(absent)), None)

    @property
    def _heartbeats(self) -> list[StateRun]:
        return self._history.heartbeats

    def _replaced_in_another_slot(self, absent: list[_Presence]) -> list[_Presence]:
        return absent

    def _shows_a_loss(self, presence: _Presence, absent: list[Period]) -> bool:
        return periods.length(absent) >= longest_gap(presence.interval)


class RecordedInventory(ExpectedInventory):
    """Each file of a host may have been asked for other GPUs, and none says that it lists them all."""

    def unread(self) -> list[str]:
        return [gpu.id for gpu in self._history.gpus if gpu.id not in self._history.runs_by_gpu]

    @property
    def _heartbeats(self) -> list[StateRun]:
        return []

    def _replaced_in_another_slot(self, absent: list[_Presence]) -> list[_Presence]:
        return []

    def _shows_a_loss(self, presence: _Presence, absent: list[Period]) -> bool:
        in_same_file = [period for period in absent[:1] if period[0] == presence.last + presence.interval]
        return periods.length(in_same_file) >= max(longest_gap(presence.interval), _SHORTEST_RECORDED_ABSENCE)


def unseen_gpu(number: int) -> str:
    """Stands for a declared GPU of which nothing is known."""
    return f"unseen-{number}"


def _covered(run: StateRun | _Presence) -> Period:
    return run.first, run.last + run.interval


def _presences(runs: list[StateRun]) -> list[_Presence]:
    by_gpu: defaultdict[str, list[_Presence]] = defaultdict(list)
    for run in runs:
        if run.component == THE_HOST:
            continue
        presences = by_gpu[run.component.id]
        if presences and run.first - presences[-1].last <= longest_gap(max(run.interval, presences[-1].interval)):
            presences[-1].last, presences[-1].interval = run.last, run.interval
            continue
        if presences:
            presences[-1].next_first = run.first
        presences.append(_Presence(run.component.id, run.first, run.last, run.interval))
    return sorted(
        (presence for presences in by_gpu.values() for presence in presences), key=lambda presence: presence.first
    )
