"""Notes the job behind each Xid, and opens one incident over an Xid that many hosts share."""

from collections import defaultdict

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import xid_spread
from fleetview_analysis.model.incidents import FLEET, Incident
from fleetview_analysis.rules.gpu.driver_events import APPLICATION_QUIET
from fleetview_collector.evaluation.attribution import explain
from fleetview_collector.store.db.feed import ChangeKind, Changes
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import incidents, xid_hits
from fleetview_collector.store.store import Store
from fleetview_core.catalog.causes import APPLICATION_BUG, XID_RISE
from fleetview_core.util.times import FOREVER, SECOND, Micros


class XidDetector:
    name = "xids"
    every = 10 * SECOND
    reads = (
        ChangeKind.EVENTS,
        ChangeKind.PROCESSES,
        ChangeKind.CONFIG,
        ChangeKind.MILESTONES,
        ChangeKind.HOST_INCIDENTS,
    )

    def __init__(self, store: Store) -> None:
        self._store = store
        self._looked = 0
        self._first_seen: dict[str, Micros] | None = None

    def run(self, cursor: Cursor, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        latest, hosts = fleet.registry.newest_reading(now), fleet.registry.hosts
        logged = xid_hits.earliest_by_host(cursor, changes.of(ChangeKind.EVENTS, ChangeKind.PROCESSES))
        if logged and (owners := xid_hits.find_owners(cursor, logged)):
            self._store.database.write(xid_hits.save_owners, owners)
        since = [at for name, at in logged.items() if name in hosts and hosts[name].live]
        since += changes.of(ChangeKind.CONFIG, ChangeKind.MILESTONES, ChangeKind.HOST_INCIDENTS).values()
        # A host to compare with counts once its readings have come, which may be after its configuration.
        first_seen = {host.name: fleet.evaluation(host).first_seen for host in fleet.registry.live_hosts}
        if self._first_seen is not None:
            since += [at for _, at in first_seen.items() - self._first_seen.items() if at != FOREVER]
        shared = (one for one in fleet.live_incidents.values() if one.host == FLEET)
        if since or (latest > self._looked and any(one.cause in (APPLICATION_BUG.id, XID_RISE.id) for one in shared)):
            self._find(cursor, fleet, min([*since, latest]) - APPLICATION_QUIET, latest)
        self._looked, self._first_seen = latest, first_seen

    def _find(self, cursor: Cursor, fleet: FleetSnapshot, since: Micros, latest: Micros) -> None:
        since, start, stored = incidents.replay_window(cursor, self.name, since)
        start -= xid_spread.RISE
        # An outage already covers its hosts.
        taken, by_host = incidents.in_outages(cursor, start), defaultdict[str, dict[str, Incident]](dict)
        for key, incident in incidents.found_by(cursor, incidents.HOST_DIAGNOSIS, start).items():
            if key not in taken:
                by_host[incident.host][key] = incident
        # A host that is newer than the snapshot comes with the next changes.
        hits = [hit for hit in xid_hits.read(cursor, None, start, recordings=False) if hit.host in fleet.registry.hosts]
        found = xid_spread.find(hits, fleet.xids, lambda began: explain(cursor, fleet, began), by_host, latest)
        current = [one for one in found if one.children and (one.closed or FOREVER) >= since]
        self._store.replace_incidents(self.name, stored, current)
