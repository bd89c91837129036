"""What a job is, and what it is given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.fleet import attribution
from fleetview_analysis.fleet.attribution import Attribution
from fleetview_collector.evaluation.hosts import HostEvaluator
from fleetview_collector.store.state import records
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_collector.store.state.configurations import Configurations
from fleetview_collector.store.state.incidents import IncidentStore
from fleetview_collector.store.state.registry import Host, Registry
from fleetview_core.catalog.xids import XidTable
from fleetview_core.config.settings import Settings
from fleetview_core.util.times import HOUR, Micros


@dataclass(frozen=True)
class Lookups:
    """What reading a store takes beside a cursor, be it the collector's own or a copy from the archive."""

    xids: XidTable
    registry: Registry
    logbook: AuditLog
    configurations: Configurations

    def explain(self, cursor: Cursor, began: Mapping[str, Micros]) -> Attribution | None:
        """What separates these hosts from the others that were there: live ones, or recordings if they are such."""
        if len(began) < attribution.FEWEST_HOSTS:
            return None
        first, last, live = min(began.values()), max(began.values()), self.registry.hosts[next(iter(began))].live

        def was_there(host: Host) -> bool:
            return host.live == live and (not live or (self.first_seen(host) <= last and host.newest >= first - HOUR))

        hosts = [host for host in list(self.registry.hosts.values()) if host.name in began or was_there(host)]
        milestones = records.milestones(cursor, None, first - HOUR, last)
        return attribution.explain(began, self.configurations.of(cursor, hosts), milestones)

    def first_seen(self, host: Host) -> Micros:
        raise NotImplementedError


@dataclass(frozen=True)
class Workbench(Lookups):
    settings: Settings
    ledger: IncidentStore
    analyst: HostEvaluator
    # By host: what is odd about its name or its machine id, worded like the state of a source.
    identities: dict[str, str] = field(default_factory=dict)

    def live_hosts(self) -> list[Host]:
        return [host for host in list(self.registry.hosts.values()) if host.live]

    def latest_reading(self, now: Micros) -> Micros:
        """The fleet's own time, by which its incidents end."""
        return min(now, max((host.newest for host in self.live_hosts()), default=0))

    def first_seen(self, host: Host) -> Micros:
        return self.analyst.verdict(host).first_seen


class Detector(Protocol):
    # Names it in `status`, and marks its incidents.
    name: str
    every: Micros

    def run(self, cursor: Cursor, upto: Micros, now: Micros) -> None:
        """Takes in all that arrived by `upto`. After a failure or a crash it must be able to do so again."""
