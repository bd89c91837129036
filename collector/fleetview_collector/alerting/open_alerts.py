"""Reads the incidents that alerts are about."""

from collections import defaultdict
from collections.abc import Sequence

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.incidents import Incident
from fleetview_collector.alerting.routing import Alert, Alerts, speaks_for
from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.model.batch import COLUMN
from fleetview_collector.queries import listings
from fleetview_collector.store.state import incidents
from fleetview_collector.store.state.registry import Host, Registry
from fleetview_core import schemas
from fleetview_core.catalog import causes
from fleetview_core.catalog.metrics import HOST
from fleetview_core.catalog.nvml_codes import DriverState
from fleetview_core.util.times import DAY, HOUR, MINUTE, Micros

# A host whose newest reading was this old when it arrived is replaying history.
REPLAYED_AFTER = HOUR
# How long a paused host may be away before its silence is news.
LONGEST_REBOOT = 20 * MINUTE


def current(bench: Workbench, now: Micros) -> Alerts:
    """From memory alone."""
    live = {one.id: one.incident for one in bench.ledger.all_open() if not one.incident.imported}
    parents = defaultdict(list)
    for key, parent in live.items():
        for child in parent.children:
            if child in live and speaks_for(parent, live[child]):
                parents[child].append(key)
    found = {}
    for key, incident in live.items():
        hosts = [host for name in incident.present_hosts if (host := bench.registry.hosts.get(name))]
        acknowledged = bench.logbook.acknowledgement((key, *parents[key]), incident, now) is not None
        found[key] = Alert(
            key,
            incident,
            pools=frozenset(host.pool for host in hosts if host.pool),
            parents=tuple(parents[key]),
            silenced=bench.logbook.silence_of(incident, now) is not None,
            acknowledged=acknowledged,
            outgrown=next(
                (one.id for one in bench.logbook.acknowledgements([key], now) if not one.covers(incident)), None
            ),
            # Neither begins an alert, and neither ends one.
            is_excused=all(
                _is_replayed(host, incident, now) or _is_planned_work(bench.registry, host, incident, now)
                for host in hosts
            ),
        )
    return found


def _is_replayed(host: Host, incident: Incident, now: Micros) -> bool:
    age = now - incident.opened
    if host.newest:
        # Where a replay ends, silence begins. Any other fresh incident comes from a fresh event.
        is_news = age <= REPLAYED_AFTER and causes.HOST_SILENT.id not in (incident.cause, incident.common_cause)
        return host.arrived - host.lag - host.newest > REPLAYED_AFTER and not is_news
    # It has sent only events, or nothing although it is expected.
    return host.declared is None and age > DAY


def _is_planned_work(registry: Registry, host: Host, incident: Incident, now: Micros) -> bool:
    """An upgrade under `agent pause` brings warnings, a mismatch and a reboot. Other critical faults are told."""
    expected = {causes.HOST_SILENT.id, causes.DRIVER_LIBRARY_MISMATCH.id} & {incident.cause, incident.common_cause}
    itself, latest = host.devices.get(HOST), registry.latest
    if itself is None or itself.key >= len(latest) or (incident.severity == causes.Severity.CRITICAL and not expected):
        return False
    was_paused: bool = latest.item(itself.key, COLUMN["driver_state"]) == DriverState.PAUSED
    return was_paused and now - min(host.newest + host.lag, host.arrived) <= LONGEST_REBOOT


def described(
    cursor: Cursor, bench: Workbench, alerts: Alerts, ids: Sequence[str], now: Micros
) -> list[schemas.Incident]:
    """The open ones as they were when the round began, and the ended ones from the store."""
    found = [incidents.StoredIncident(key, alerts[key].incident) for key in ids if key in alerts]
    if ended := [key for key in ids if key not in alerts]:
        found += incidents.select(cursor, "WHERE id IN (SELECT unnest(?::VARCHAR[]))", [ended])
    return listings.incident_views(cursor, bench, found, now)
