"""Reads hosts' histories from the store, no further back than a diagnosis needs."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.diagnosis.correlation import FLAPPING
from fleetview_analysis.model import clocks
from fleetview_analysis.model.history import History, Origin
from fleetview_collector.model.registry import Host
from fleetview_collector.store.db.database import horizons_of
from fleetview_collector.store.samples import state_runs
from fleetview_collector.store.state import records
from fleetview_core.model.facts import IMPORTED
from fleetview_core.util.times import DAY, FOREVER, Micros

# New data changes nothing that was over this long before it.
REACH = DAY
# Faults this far apart are never correlated.
_APART = 2 * FLAPPING


def horizons(cursor: Cursor, changed_from: dict[str, Micros]) -> dict[str, Micros]:
    """By host: a time before its changes at which nothing was wrong, so that what came earlier cannot matter."""
    found = {host: max(0, at - REACH) for host, at in changed_from.items()}
    unsettled = {host: at for host, at in found.items() if at}
    while unsettled:
        joined, parameters = horizons_of("host", unsettled)
        cursor.execute(
            f"""SELECT host, greatest(0, min(opened) - {_APART}) FROM incident JOIN {joined} USING (host)
            WHERE job = 'host' AND NOT imported AND state != 'retracted' AND horizon > 0
                AND opened < horizon + {_APART} AND coalesce(closed, {FOREVER}) > horizon - {_APART}
            GROUP BY host""",
            parameters,
        )
        unsettled = dict(cursor.fetchall())
        found |= unsettled
    return found


def load(cursor: Cursor, since: dict[Host, Micros]) -> dict[Host, list[History]]:
    """A host's own history first. Files imported under a live host's name are judged apart from it, and whole."""
    devices = {host: list(host.devices.values()) for host in since}
    by_key = {device.key: since[host] for host, listed in devices.items() for device in listed}
    names = {device.key: (host.name, device.gpu.id) for host, listed in devices.items() for device in listed}
    all_runs, software = state_runs.by_host(cursor, by_key, names), records.software_by_device(cursor, by_key)
    all_events = records.events_by_host(cursor, {host.name: at for host, at in since.items()})
    others = state_runs.others_by_host(cursor, {host.name: at for host, at in since.items()})
    found = {}
    for host, listed in devices.items():
        gpus, events = [device.gpu for device in listed if device.gpu.id], all_events[host.name]
        live, recording = (host.name, Origin.LIVE), (host.name, Origin.RECORDING)
        imported = [event for event in events if event.source == IMPORTED]
        recorded = History(host.name, gpus, all_runs[recording], imported, Origin.RECORDING)
        # State runs beyond its newest reading date from a clock that has since been put back.
        own_runs = [run for run in all_runs[live] if run.first <= host.newest]
        own_events = clocks.not_after_arrival([event for event in events if event.source != IMPORTED], host.ahead)
        own = History(host.name, gpus, own_runs, own_events)
        own.other_runs, recorded.other_runs = others[live], others[recording]
        found[host] = [own] if host.live else []
        found[host] += [recorded] if recorded.runs or recorded.other_runs or recorded.events or not host.live else []
        found[host][0].snapshots = [snapshot for device in listed for snapshot in software[device.key]]
    return found
