"""Diagnoses the hosts again whose checkpoints were made under other rules or settings, newest history first."""

from collections import deque

from fleetview_collector.evaluation.diagnosis import Diagnoser, Rules
from fleetview_collector.evaluation.hosts import HostEvaluator
from fleetview_collector.evaluation.workers import Workers
from fleetview_collector.model.registry import Host
from fleetview_collector.store.store import Store
from fleetview_core.util.times import FOREVER, Micros

HOSTS_AT_ONCE = 64


class Replay:
    """One thread runs it. A host's checkpoint names its rules, so a restart goes on with the hosts that are left."""

    def __init__(self, store: Store, rules: Rules, rounds: HostEvaluator, workers: Workers) -> None:
        self._store, self._rules, self._rounds = store, rules, rounds
        self._diagnoser = Diagnoser(store, rules, rounds.observed, workers, long=True)
        fleet = store.snapshot
        troubled = {one.incident.host for one in fleet.open_incidents.values()}
        outdated = sorted(
            filter(self._is_outdated, fleet.registry.hosts.values()),
            key=lambda host: (host.name not in troubled, -host.newest),
        )
        batches = [
            [host.name for host in outdated[start : start + HOSTS_AT_ONCE]]
            for start in range(0, len(outdated), HOSTS_AT_ONCE)
        ]
        # Every host's last day comes before any host's whole history.
        self._steps = deque[tuple[Micros, list[str]]]((since, batch) for since in (FOREVER, 0) for batch in batches)

    @property
    def hosts_left(self) -> int:
        return sum(len(names) for since, names in list(self._steps) if not since)

    @property
    def steps_left(self) -> int:
        return len(self._steps)

    def step(self) -> None:
        """A step that fails is taken again after the others."""
        if not (self._steps and self._rounds.has_started):
            return
        # It stays in the queue meanwhile, so that its hosts count as left.
        (since, names), known = self._steps[0], self._store.snapshot.registry.hosts
        left = [name for name in names if name in known and self._is_outdated(known[name])]
        try:
            left = list(self._diagnoser.diagnose(dict.fromkeys(left, since)))
        finally:
            if left and not since:
                self._steps.append((since, left))
            self._steps.popleft()

    def _is_outdated(self, host: Host) -> bool:
        """The regular round takes a host that has no checkpoint, or whose diagnosis has failed."""
        state = self._store.snapshot.evaluation(host)
        return bool(state.diagnosed) and not state.error and state.rules != self._rules.version(host)
