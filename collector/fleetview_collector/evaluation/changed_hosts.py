"""Tells a detector which hosts to look at again, so that it need not go over them all."""

from collections.abc import Mapping

from fleetview_collector.model.evaluation import HostEvalState
from fleetview_collector.store.db.feed import ChangeKind, Changes
from fleetview_collector.store.snapshot import FleetSnapshot


class ChangedHosts:
    """Those with a new description, a new diagnosis or an operator's action."""

    reads = (ChangeKind.HISTORY, ChangeKind.ACTIONS)

    def __init__(self) -> None:
        self._evaluations: Mapping[str, HostEvalState] = {}
        self._known: set[str] = set()
        self.is_first = True

    def find(self, fleet: FleetSnapshot, changes: Changes) -> set[str]:
        """At first, all. Some may be gone from the registry."""
        hosts, before = fleet.registry.hosts, self._evaluations
        names = changes.of(*self.reads).keys() & hosts.keys()
        if fleet.evaluations is not before:
            names.update([name for name, one in fleet.evaluations.items() if before.get(name) is not one])
        if len(self._known) + len(names - self._known) != len(hosts):
            names |= self._known ^ hosts.keys()
        return names

    def dealt_with(self, fleet: FleetSnapshot, names: set[str]) -> None:
        """Until then, `find` gives them again."""
        self._evaluations, self.is_first = fleet.evaluations, False
        self._known |= names
        self._known -= {name for name in names if name not in fleet.registry.hosts}
