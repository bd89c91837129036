"""Opens one incident over hosts that fail together."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import correlated_outage, outage_incidents
from fleetview_analysis.fleet.attribution import Attribution
from fleetview_analysis.fleet.capacity_loss import USUAL_OVER, FleetHost, FleetSizes, Headcounts
from fleetview_analysis.fleet.correlated_outage import CALM
from fleetview_analysis.model.incidents import Incident
from fleetview_collector.evaluation.attribution import explain
from fleetview_collector.evaluation.changed_hosts import ChangedHosts
from fleetview_collector.evaluation.past_weeks import PRESENT, PastWeeks
from fleetview_collector.model.registry import Host
from fleetview_collector.store.db.feed import ChangeKind, Changes
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import incidents
from fleetview_collector.store.store import Store
from fleetview_core.util.times import FOREVER, SECOND, Micros

_CONTEXT = (ChangeKind.CONFIG, ChangeKind.MILESTONES)


class OutageDetector:
    name = incidents.OUTAGES
    every = SECOND
    reads = (ChangeKind.LOSSES, ChangeKind.HOST_INCIDENTS, *_CONTEXT, *ChangedHosts.reads)

    def __init__(self, store: Store, rules: str) -> None:
        self._store, self._changed_hosts = store, ChangedHosts()
        self.backlog = PastWeeks(store.database, self.name, rules)
        self._members: dict[str, FleetHost] = {}
        self._headcounts: Headcounts | None = None
        # By host: when a maintenance that is under way or planned ends.
        self._maintenance_ends: dict[str, Micros] = {}
        # From when the members' changes have yet to be dealt with. After a start, that is the present.
        self._unsettled: list[Micros] = [FOREVER]
        self._closes_at = FOREVER
        self._attributions: dict[frozenset[tuple[str, Micros]], Attribution | None] = {}

    def run(self, cursor: Cursor, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        self._note_members(fleet, changes, now)
        # What tells hosts apart may arrive after a failure does, and an outage quotes its children.
        context = min((at - CALM for at in changes.of(*_CONTEXT).values()), default=FOREVER)
        if context < FOREVER or self._unsettled:
            self._attributions.clear()
        reworded = incidents.ends_since(cursor, self.name, context, changes.of(ChangeKind.HOST_INCIDENTS))
        earliest = [*self._unsettled, *changes.of(ChangeKind.LOSSES).values()]
        if not (earliest or reworded or now >= self._closes_at):
            return
        latest = fleet.registry.newest_reading(now)
        earliest += [at for at in reworded if at >= latest - PRESENT]
        if earliest or latest >= self._closes_at:
            since = self.backlog.defer(cursor, min([*earliest, latest]) - CALM, latest)
            since, start, stored = incidents.replay_window(cursor, self.name, since)
            found, closes_at = self._find(cursor, fleet, since, start, FOREVER, latest)
            self._store.replace_incidents(self.name, stored, found)
            self._closes_at, self._unsettled = closes_at, []
        self.backlog.add_weeks([at for at in reworded if at < latest - PRESENT])

    def replay(self, cursor: Cursor, fleet: FleetSnapshot, now: Micros) -> None:
        since, until = self.backlog.next_week
        start, stored = incidents.past_window(cursor, self.name, since, until)
        found, _ = self._find(cursor, fleet, since, start, until + CALM, fleet.registry.newest_reading(now))
        self.backlog.finish(self._store, self.name, stored, found)

    def _note_members(self, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        names, is_first = self._changed_hosts.find(fleet, changes), self._changed_hosts.is_first
        names.update(name for name, end in self._maintenance_ends.items() if end <= now)
        for name in names:
            host, known = fleet.registry.hosts.get(name), self._members.pop(name, None)
            self._maintenance_ends.pop(name, None)
            if not (host and host.live):
                self._headcounts = None if known else self._headcounts
                continue
            member = self._members[name] = _member(fleet, host, now)
            if ends := [end for _, end in fleet.audit_log.maintenance(name) if now < end < FOREVER]:
                self._maintenance_ends[name] = min(ends)
            if member != known:
                self._headcounts = None
                # After a start, only the feed tells which hosts are new.
                if not is_first or changes.by_kind.get(ChangeKind.HISTORY, {}).get(name) == 0:
                    is_new = not known or known.first_seen != member.first_seen
                    self._unsettled.append(member.first_seen if is_new else FOREVER)
        self._changed_hosts.dealt_with(fleet, names)

    def _find(
        self, cursor: Cursor, fleet: FleetSnapshot, since: Micros, start: Micros, until: Micros, latest: Micros
    ) -> tuple[list[Incident], Micros]:
        """Those not closed before `since`, from the faults up to `until`; and when one will close with no more news."""
        self._headcounts = self._headcounts or Headcounts(self._members)
        children = incidents.with_losses(cursor, start - USUAL_OVER, until)
        sizes = FleetSizes(self._headcounts, children)
        outages = [outage for outage in correlated_outage.find(sizes) if outage.confirmed_closed >= since]
        if (opened := min((outage.opened for outage in outages), default=start)) < start:
            return self._find(cursor, fleet, since, opened, until, latest)
        found, attributions, closes_at = [], {}, FOREVER
        for outage in outages:
            began = outage_incidents.onsets(outage)
            key = frozenset(began.items())
            attributions[key] = self._attributions[key] if key in self._attributions else explain(cursor, fleet, began)
            found.append(outage_incidents.describe(outage, sizes, children, attributions[key], latest))
            if found[-1].closed is None:
                closes_at = min(closes_at, outage.confirmed_closed)
        if until == FOREVER:
            self._attributions = attributions
        return [one for one in found if (one.closed or FOREVER) >= since], closes_at


def _member(fleet: FleetSnapshot, host: Host, now: Micros) -> FleetHost:
    evaluation, planned = fleet.evaluation(host), fleet.audit_log.maintenance(host.name)
    # What is still broken at its end counts only once that has come.
    maintenance = tuple((start, end if end <= now else FOREVER) for start, end in planned)
    if evaluation.has_left:
        return FleetHost(host.pool, len(host.gpus), evaluation.first_seen, host.newest, maintenance)
    return FleetHost(host.pool, evaluation.expected, evaluation.first_seen, FOREVER, maintenance)
