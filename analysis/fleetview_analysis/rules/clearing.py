"""When a fault that the driver logged is over. A log never says so; this looks for the signs."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import pairwise

from fleetview_analysis.model.faults import Fault
from fleetview_analysis.model.history import History, StateRun
from fleetview_core.catalog.components import GPU, THE_HOST, Component
from fleetview_core.catalog.events import RESTARTS
from fleetview_core.catalog.nvml_codes import DriverState
from fleetview_core.model.facts import longest_gap
from fleetview_core.util.times import DAY, FOREVER, HOUR, MINUTE, Micros

# A GPU that is really gone stops answering long before this.
STILL_ANSWERING = 10 * MINUTE
QUIET_IF_NO_RECOVERY_NEEDED = HOUR
QUIET_OTHERWISE = DAY
# The driver announces itself after it has probed the GPUs, so that line does not undo a failure just before it.
PROBING = MINUTE


class _Recovery:
    """One GPU's signs of recovery, each oldest first."""

    def __init__(self, runs: list[StateRun]) -> None:
        pairs = list(pairwise(runs))
        with_action = [run for run in runs if "recovery_action" in run.signals]
        self.runs = runs
        self.good = [run for run in runs if run.answered]
        self.needs_none = [run for run in with_action if run.answered and not run.signals["recovery_action"]]
        self.resumed = [run.first for run in runs[:1]]
        self.resumed += [
            after.first for before, after in pairs if after.first - before.last > longest_gap(before.interval)
        ]
        recovered = [after.first for before, after in pairs if not before.answered]
        restarted = [run.first for run in runs if run.restarted]
        withdrawn = [
            after.first
            for before, after in pairwise(with_action)
            if before.signals["recovery_action"] and not after.signals["recovery_action"]
        ]
        self.returns = sorted(self.resumed + recovered + restarted)
        self.resets = sorted(restarted + withdrawn)


class Clearing:
    """Each `after_` method takes the time of the fault's latest line, and gives the time it cleared or None."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._restarts = [event.at for event in history.events if event.kind in RESTARTS]
        self._withdrawn: defaultdict[Component, list[Micros]] = defaultdict(list)
        self._recoveries: dict[Component, _Recovery] = {}

    def recovery_withdrawn(self, subject: Component, at: Micros) -> None:
        self._withdrawn[subject].append(at)

    def by_operator(self, fault: Fault) -> Micros | None:
        declared = self._history.declared
        said = [at for at, gone in declared.departures if gone == fault.subject != THE_HOST]
        for at, cause, _, (first, last) in (one for one in declared.resolutions if one.covers(fault.subject)):
            is_part = fault.opened <= last and (fault.cause.id == cause or fault.opened >= first)
            # A resolution covers all that had been heard by then, whatever the host's clock made of it.
            if 0 < fault.heard <= at and (is_part or fault.cause.id == cause):
                said.append(max(at, fault.latest + 1))
            elif is_part:
                said.append(at)
        return min((at for at in said if at > fault.latest), default=None)

    def after_quiet(self, since: Micros, quiet: Micros) -> Micros | None:
        if self._history.latest >= since + quiet:
            return since + quiet
        self._history.look_again(since + quiet)
        return None

    def after_reset(self, subject: Component, since: Micros, critical: bool) -> Micros | None:
        restart = _next(self._restarts, since)
        if subject == THE_HOST:
            # An NVSwitch is reset only together with every GPU, and no one GPU shows that it was.
            present = [name for name, runs in self._history.runs_by_gpu.items() if runs[-1].last > since]
            each = [self._reset_of(self._of(GPU(name)), since, restart, critical) for name in present]
            return _finite(min(restart, max(each, default=FOREVER)))
        recovery = self._of(subject)
        needs_none = self._reading(recovery.needs_none, since + QUIET_IF_NO_RECOVERY_NEEDED)
        withdrawn = _next(self._withdrawn[subject], since - 1)
        return _finite(min(self._reset_of(recovery, since, restart, critical), needs_none, withdrawn))

    def after_return(self, subject: Component, since: Micros) -> Micros | None:
        recovery = self._of(subject)
        if not recovery.runs:
            # Never read, so it cannot be seen to return; if it is still gone, the driver says so again at boot.
            return _finite(_next(self._restarts, since + PROBING))
        # A reading under way when the GPU fell can be stamped just after its line.
        returned = _next(recovery.returns, since + recovery.runs[0].interval // 2)
        return _finite(
            self._reading(recovery.good, min(returned, _next(self._restarts, since), since + STILL_ANSWERING))
        )

    def after_driver_reload(self, since: Micros) -> Micros | None:
        working = (run.first for run in self._history.heartbeats if _driver(run) == DriverState.OK)
        return _finite(min(_next(self._restarts, since), _next(list(working), since)))

    def driver_works(self, at: Micros) -> bool:
        """Whether the host's own library works with the module that was loaded at this time."""
        reloaded = _next(self._restarts, at)
        runs = self._history.heartbeats or self._history.runs
        states = {_driver(run) for run in runs if run.last + run.interval >= at and run.first < reloaded}
        return DriverState.OK in states and DriverState.MISMATCH not in states

    def _of(self, subject: Component) -> _Recovery:
        if subject not in self._recoveries:
            self._recoveries[subject] = _Recovery(self._history.runs_by_gpu.get(subject.id, []))
        return self._recoveries[subject]

    def _reset_of(self, recovery: _Recovery, since: Micros, restart: Micros, critical: bool) -> Micros:
        if not recovery.runs or recovery.runs[-1].last < since:
            # A log alone has no readings to wait for.
            return restart
        # A reset needs every NVML client gone, so one that left no other sign still left a gap in the readings.
        unseen = max(since + QUIET_OTHERWISE, _next(recovery.resumed, since) if critical else 0)
        return self._reading(recovery.good, min(restart, _next(recovery.resets, since), unseen))

    def _reading(self, runs: list[StateRun], start: Micros) -> Micros:
        """The first of these state runs' readings from `start` on."""
        position = bisect_left(runs, start, key=lambda run: run.last)
        if position < len(runs):
            return max(runs[position].first, start)
        if self._history.latest - STILL_ANSWERING < start < FOREVER:
            self._history.look_again(start)
        return FOREVER


def _driver(run: StateRun) -> int:
    return run.signals.get("driver_state", DriverState.OK)


def _next(moments: list[Micros], after: Micros) -> Micros:
    position = bisect_right(moments, after)
    return moments[position] if position < len(moments) else FOREVER


def _finite(moment: Micros) -> Micros | None:
    return None if moment == FOREVER else moment
