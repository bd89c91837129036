"""Opens one incident over hosts that fail together."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import correlated_outage, outage_incidents
from fleetview_analysis.fleet.attribution import Attribution
from fleetview_analysis.fleet.capacity_loss import USUAL_OVER, FleetHost, FleetSizes
from fleetview_collector.evaluation.attribution import explain
from fleetview_collector.model.registry import Host
from fleetview_collector.store.db.feed import ChangeKind, Changes
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import incidents
from fleetview_collector.store.store import Store
from fleetview_core.util.times import FOREVER, SECOND, Micros


class OutageDetector:
    name = incidents.OUTAGES
    every = SECOND
    reads = (ChangeKind.HOST_INCIDENTS, ChangeKind.CONFIG, ChangeKind.MILESTONES)

    def __init__(self, store: Store) -> None:
        self._store = store
        self._members: dict[str, FleetHost] = {}
        self._closes_at = FOREVER
        self._attributions: dict[frozenset[tuple[str, Micros]], Attribution | None] = {}

    def run(self, cursor: Cursor, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        latest = fleet.registry.newest_reading(now)
        members = {host.name: _member(fleet, host, now) for host in fleet.registry.live_hosts}
        # What tells hosts apart, and the hosts to compare with, may arrive after a failure does.
        context = list(changes.of(ChangeKind.CONFIG, ChangeKind.MILESTONES).values())
        for name, member in members.items() - self._members.items():
            known = self._members.get(name)
            context.append(latest if known and known.first_seen == member.first_seen else member.first_seen)
        if context:
            self._attributions.clear()
        earliest = [*context, *changes.of(ChangeKind.HOST_INCIDENTS).values()]
        if earliest or latest >= self._closes_at:
            self._find(cursor, fleet, members, min([*earliest, latest]) - correlated_outage.CALM, latest)
        self._members = members

    def _find(
        self, cursor: Cursor, fleet: FleetSnapshot, members: dict[str, FleetHost], since: Micros, latest: Micros
    ) -> None:
        since, start, stored = incidents.replay_window(cursor, self.name, since)
        children = incidents.found_by(cursor, incidents.HOST_DIAGNOSIS, start - USUAL_OVER)
        sizes = FleetSizes(members, children)
        found, attributions = [], {}
        self._closes_at = FOREVER
        for outage in (outage for outage in correlated_outage.find(sizes) if outage.confirmed_closed >= since):
            began = outage_incidents.onsets(outage)
            key = frozenset(began.items())
            attributions[key] = self._attributions[key] if key in self._attributions else explain(cursor, fleet, began)
            found.append(outage_incidents.describe(outage, sizes, children, attributions[key], latest))
            if found[-1].closed is None:
                self._closes_at = min(self._closes_at, outage.confirmed_closed)
        self._attributions = attributions
        self._store.replace_incidents(self.name, stored, [one for one in found if (one.closed or FOREVER) >= since])


def _member(fleet: FleetSnapshot, host: Host, now: Micros) -> FleetHost:
    evaluation, planned = fleet.evaluation(host), fleet.audit_log.maintenance(host.name)
    # What is still broken at its end counts only once that has come.
    maintenance = tuple((start, end if end <= now else FOREVER) for start, end in planned)
    if evaluation.has_left:
        return FleetHost(host.pool, len(host.gpus), evaluation.first_seen, host.newest, maintenance)
    return FleetHost(host.pool, evaluation.expected, evaluation.first_seen, FOREVER, maintenance)
