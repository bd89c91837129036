"""Notes the job behind each Xid, and opens one incident over an Xid that many hosts share."""

from collections import defaultdict

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import xid_spread
from fleetview_analysis.model.incidents import FLEET, Incident
from fleetview_analysis.rules.gpu.driver_events import APPLICATION_QUIET
from fleetview_collector.evaluation import hosts
from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.store.db.database import get_meta, set_meta
from fleetview_collector.store.state import incidents, records, xid_hits
from fleetview_core.catalog.causes import APPLICATION_BUG, XID_RISE
from fleetview_core.util.times import FOREVER, SECOND, Micros


class XidDetector:
    name = "xids"
    every = 10 * SECOND

    def __init__(self, bench: Workbench) -> None:
        self._bench = bench
        self._seen_revision = self._looked = 0
        self._first_seen: dict[str, Micros] | None = None

    def run(self, cursor: Cursor, upto: Micros, now: Micros) -> None:
        bench, revision, latest = self._bench, self._bench.analyst.settled or 0, self._bench.latest_reading(now)
        noted = int(get_meta(cursor, "xids_upto") or 0)
        if news := xid_hits.news(cursor, noted, upto):
            xid_hits.note_owners(cursor, news)
        since = [at for name, at in news.items() if bench.registry.hosts[name].live]
        since += records.context_news(cursor, noted, upto)
        # A host to compare with counts once its readings have come, which may be after its configuration.
        first_seen = {host.name: bench.first_seen(host) for host in bench.live_hosts()}
        if self._first_seen is not None:
            since += [at for _, at in first_seen.items() - self._first_seen.items() if at != FOREVER]
        if self._seen_revision:
            changed = incidents.changed_since(cursor, hosts.JOB, self._seen_revision)
            since += [opened for _, imported, opened in changed if not imported]
        has_open = any(one.incident.cause in (APPLICATION_BUG.id, XID_RISE.id) for one in bench.ledger.open_on(FLEET))
        if since or (has_open and latest > self._looked):
            self._find(cursor, min([*since, latest]) - APPLICATION_QUIET, latest)
        self._seen_revision, self._looked, self._first_seen = revision, latest, first_seen
        if upto > noted:
            set_meta(cursor, "xids_upto", upto)

    def _find(self, cursor: Cursor, since: Micros, latest: Micros) -> None:
        bench, (since, start, stored) = self._bench, incidents.undecided(cursor, self.name, since)
        start -= xid_spread.RISE
        # A drop already speaks for its hosts.
        drops = [one.incident for one in incidents.of_job(cursor, "drops", since=start) if not one.retracted]
        taken = {child for drop in drops for child in drop.children}
        by_host: defaultdict[str, dict[str, Incident]] = defaultdict(dict)
        for one in incidents.of_job(cursor, hosts.JOB, since=start):
            if not (one.retracted or one.incident.imported or one.id in taken):
                by_host[one.incident.host][one.id] = one.incident
        hits = [hit for hit in xid_hits.read(cursor, None, start) if not hit.imported]
        found = xid_spread.find(hits, bench.xids, lambda began: bench.explain(cursor, began), by_host, latest)
        current = [one for one in found if one.children and (one.closed or FOREVER) >= since]
        bench.ledger.update(cursor, self.name, stored, current)
