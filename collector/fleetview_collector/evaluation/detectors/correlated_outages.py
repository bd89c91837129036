"""Opens one incident over hosts that fail together."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import correlated_outage, outage_incidents
from fleetview_analysis.fleet.attribution import Attribution
from fleetview_analysis.fleet.capacity_loss import USUAL_OVER, FleetHost, FleetSizes
from fleetview_collector.evaluation import hosts
from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.store.state import incidents, records
from fleetview_collector.store.state.registry import Host
from fleetview_core.util.times import FOREVER, SECOND, Micros


class OutageDetector:
    name = "drops"
    every = SECOND

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._seen_revision = self._seen_arrival = 0
        self._members: dict[str, FleetHost] = {}
        self._closes_at = FOREVER
        self._contrasts: dict[frozenset[tuple[str, Micros]], Attribution | None] = {}

    def run(self, cursor: Cursor, upto: Micros, now: Micros) -> None:
        bench, revision, latest = self._bench, self._bench.analyst.settled or 0, self._bench.latest_reading(now)
        members = {host.name: self._member(host, now) for host in bench.live_hosts()}
        # What tells hosts apart, and the hosts to compare with, may arrive after a failure does.
        context = records.context_news(cursor, self._seen_arrival, upto)
        for name, member in members.items() - self._members.items():
            known = self._members.get(name)
            context.append(latest if known and known.first_seen == member.first_seen else member.first_seen)
        if context:
            self._contrasts.clear()
        changed = incidents.changed_since(cursor, hosts.JOB, self._seen_revision)
        news = context + [opened for _, imported, opened in changed if not imported]
        if news or latest >= self._closes_at:
            self._find(cursor, members, min([*news, latest]) - correlated_outage.CALM, latest)
        self._seen_revision, self._seen_arrival, self._members = revision, upto, members

    def _member(self, host: Host, now: Micros) -> FleetHost:
        evaluation, planned = self._bench.analyst.verdict(host), self._bench.logbook.maintenance(host.name)
        # What is still broken at its end counts only once that has come.
        maintenance = tuple((start, end if end <= now else FOREVER) for start, end in planned)
        if evaluation.has_left:
            return FleetHost(host.pool, len(host.gpus), evaluation.first_seen, host.newest, maintenance)
        return FleetHost(host.pool, evaluation.expected, evaluation.first_seen, FOREVER, maintenance)

    def _find(self, cursor: Cursor, members: dict[str, FleetHost], since: Micros, latest: Micros) -> None:
        bench, (since, start, stored) = self._bench, incidents.undecided(cursor, self.name, since)
        children = {
            one.id: one.incident
            for one in incidents.of_job(cursor, hosts.JOB, since=start - USUAL_OVER)
            if not one.retracted and not one.incident.imported
        }
        census = FleetSizes(members, children)
        found, contrasts = [], {}
        self._closes_at = FOREVER
        for drop in (drop for drop in correlated_outage.find(census) if drop.confirmed_closed >= since):
            began = outage_incidents.onsets(drop)
            key = frozenset(began.items())
            contrasts[key] = self._contrasts[key] if key in self._contrasts else bench.explain(cursor, began)
            found.append(outage_incidents.describe(drop, census, children, contrasts[key], latest))
            if found[-1].closed is None:
                self._closes_at = min(self._closes_at, drop.confirmed_closed)
        self._contrasts = contrasts
        bench.ledger.update(cursor, self.name, stored, [one for one in found if (one.closed or FOREVER) >= since])
