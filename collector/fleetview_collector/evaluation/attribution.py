"""Finds what separates the hosts that something hit from the others."""

from collections.abc import Mapping

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import attribution
from fleetview_analysis.fleet.attribution import Attribution
from fleetview_collector.model.registry import Host
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import records
from fleetview_core.util.times import HOUR, Micros


def explain(
    cursor: Cursor, fleet: FleetSnapshot, began: Mapping[str, Micros], only_recent: bool = False
) -> Attribution | None:
    """They are compared with the others that were there: live hosts, or recordings if they are recordings."""
    known = fleet.registry.hosts
    began = {name: at for name, at in began.items() if name in known}
    if len(began) < attribution.FEWEST_HOSTS:
        return None
    first, last, live = min(began.values()), max(began.values()), known[next(iter(began))].live
    milestones = records.milestones(cursor, None, first - HOUR, last)
    hit = fleet.configs(cursor, [known[name] for name in began]) if only_recent else None
    if hit and not attribution.may_follow_a_change(began, hit, milestones):
        return None

    def was_there(host: Host) -> bool:
        is_concurrent = fleet.evaluation(host).first_seen <= last and host.newest >= first - HOUR
        return host.live == live and (is_concurrent or not live)

    hosts = [host for host in known.values() if host.name in began or was_there(host)]
    return attribution.explain(began, fleet.configs(cursor, hosts), milestones)
