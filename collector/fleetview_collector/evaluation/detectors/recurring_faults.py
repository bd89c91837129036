"""Escalates the faults that come back."""

from collections import defaultdict

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import recurring_faults
from fleetview_analysis.fleet.recurring_faults import Record
from fleetview_analysis.model.incidents import Incident
from fleetview_collector.evaluation import hosts as analyst
from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.store.state import incidents, records, state_runs, xid_hits
from fleetview_collector.store.state.registry import Host
from fleetview_core.catalog.causes import REPEAT_OFFENDER, Owner
from fleetview_core.catalog.events import RESTARTS, EventKind
from fleetview_core.util.times import FOREVER, HOUR, SECOND, Micros


class RecurringFaultDetector:
    name = "offenders"
    every = 5 * SECOND

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._seen_revision = self._seen_drops = self._seen_arrival = 0
        # By host with an open one: its newest reading and its cards when it was last looked at.
        self._watched: dict[str, tuple[Micros, frozenset[str]]] = {}

    def run(self, cursor: Cursor, upto: Micros, now: Micros) -> None:
        bench, revision = self._bench, self._bench.analyst.settled or 0
        news = xid_hits.news(cursor, self._seen_arrival, upto)
        drops = bench.ledger.revision
        for job, seen in ((analyst.JOB, self._seen_revision), ("drops", self._seen_drops)):
            for name, _, opened in incidents.changed_since(cursor, job, seen):
                if name in bench.registry.hosts:
                    news[name] = min(opened, news.get(name, FOREVER))
        for incident in (one.incident for one in bench.ledger.all_open() if one.incident.cause == REPEAT_OFFENDER.id):
            host = bench.registry.hosts[incident.host]
            looked, retired = self._watched.get(host.name, (0, frozenset()))
            if not incident.imported and (
                host.newest - looked >= HOUR or retired != bench.analyst.verdict(host).retired
            ):
                news.setdefault(host.name, host.newest)
        # Recordings and late data reach further back than the rest, and are read apart from it.
        recent = {name for name, at in news.items() if at >= now - recurring_faults.QUIET}
        for names in (sorted(recent), sorted(news.keys() - recent)):
            for start in range(0, len(names), analyst.HOSTS_PER_QUERY):
                batch = names[start : start + analyst.HOSTS_PER_QUERY]
                self._judge(cursor, [bench.registry.hosts[name] for name in batch], min(map(news.__getitem__, batch)))
        self._seen_revision, self._seen_drops, self._seen_arrival = revision, drops, upto

    def _judge(self, cursor: Cursor, hosts: list[Host], since: Micros) -> None:
        since, start, stored = incidents.undecided(cursor, self.name, since, [host.name for host in hosts])
        found = [
            incident
            for record in self._records(cursor, hosts, start - recurring_faults.RETURNS_WITHIN - recurring_faults.QUIET)
            for incident in recurring_faults.find(record)
            if (incident.closed or FOREVER) >= since
        ]
        self._bench.ledger.update(cursor, self.name, stored, found)
        for host in hosts:
            self._watched[host.name] = host.newest, self._bench.analyst.verdict(host).retired

    def _records(self, cursor: Cursor, hosts: list[Host], since: Micros) -> list[Record]:
        bench, names = self._bench, [host.name for host in hosts]
        in_drops = {child for one in incidents.of_job(cursor, "drops", since=since) for child in _children(one)}
        own: defaultdict[tuple[str, bool], list[Incident]] = defaultdict(list)
        for one in incidents.of_job(cursor, analyst.JOB, names, since):
            planned = any(
                start <= one.incident.opened < end for start, end in bench.logbook.maintenance(one.incident.host)
            )
            if not (one.retracted or planned or one.id in in_drops):
                own[one.incident.host, one.incident.imported].append(one.incident)
        hits = [
            hit
            for hit in xid_hits.read(cursor, names, since)
            if bench.xids.explain(EventKind(hit.kind), hit.code).owner == Owner.APPLICATION
        ]
        buggy = xid_hits.widespread_jobs(cursor, list({hit.job for hit in hits if hit.job}))
        by_host = defaultdict(list)
        for hit in (hit for hit in hits if hit.job not in buggy):
            by_host[hit.host, hit.imported].append(hit)
        milestones = records.milestones(cursor, names, since, FOREVER)
        resets = state_runs.resets(cursor, [device.key for host in hosts for device in host.gpus], since)
        found = []
        for host in hosts:
            restarts = [one.at for one in milestones.get(host.name, []) if one.kind in RESTARTS]
            retired = bench.analyst.verdict(host).retired
            for imported in (False, True):
                key = host.name, imported
                found.append(
                    Record(
                        host.name,
                        imported,
                        {device.gpu.id: device.gpu for device in host.gpus},
                        max((one.closed or one.opened for one in own[key]), default=0) if imported else host.newest,
                        own[key],
                        by_host[key],
                        {None: restarts, **{device.gpu.id: resets[device.key] for device in host.gpus}},
                        {d.gpu.id: bench.registry.newest.item(d.key) for d in host.gpus if d.gpu.id in retired},
                    )
                )
        return found


def _children(incident: incidents.StoredIncident) -> list[str]:
    return [] if incident.retracted else incident.incident.children
