"""Keeps the `config-drift` incidents."""

from duckdb import DuckDBPyConnection as Cursor
from msgspec.structs import replace

from fleetview_analysis.drift.detector import KEY_OF_CAUSE, DriftTracker, RelatedIncidents
from fleetview_analysis.model.incidents import CloseReason, Incident
from fleetview_collector.evaluation.comparison import ConfigComparison
from fleetview_collector.store.db.feed import ChangeKind, Changes
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.state import incidents
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_collector.store.store import Store
from fleetview_core.config.baseline import Baseline
from fleetview_core.util.times import FOREVER, SECOND, Micros

_EXCUSED = "Closed because the baseline, the host's pool or its GPUs changed"


class DriftDetector:
    name = "drift"
    every = 10 * SECOND
    reads = (ChangeKind.HOST_INCIDENTS, ChangeKind.RECORDED_INCIDENTS)

    def __init__(self, store: Store, comparison: ConfigComparison) -> None:
        self._store, self._comparison = store, comparison
        self._tracker: DriftTracker | None = None
        self._tracked: Baseline | None = None
        self._is_new_store = not store.snapshot.registry.hosts
        # What closed before the baseline was last edited was judged by an earlier one, and stays as it is.
        self._floor: Micros = 0
        # By host: the incidents that already say what a drift incident would.
        self._related: RelatedIncidents | None = None

    def run(self, cursor: Cursor, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        members = self._comparison.members(cursor, fleet, None, now)
        baseline = self._comparison.baseline(members)
        # Put back only after success, so that a run which fails half way is followed by a whole one.
        tracker, self._tracker = self._tracker, None
        afresh = tracker is None or baseline != self._tracked
        if tracker is None or afresh:
            tracker = DriftTracker(baseline)
            if self._tracked is not None or not self._is_new_store:
                self._floor = min(now, self._comparison.baseline_edited())
        if self._related is None or changes:
            related = incidents.periods_by_host(cursor, list(KEY_OF_CAUSE))
            self._related = self._related if related == self._related else related
        since = tracker.update(members, self._related or {}, now)
        if afresh or since < FOREVER:
            self._save(cursor, tracker, 0 if afresh else since, afresh or tracker.regrouped, now)
        self._tracker, self._tracked = tracker, baseline

    def _save(self, cursor: Cursor, tracker: DriftTracker, since: Micros, excusing: bool, now: Micros) -> None:
        floor = max(since, self._floor)
        stored = [
            one
            for one in incidents.of_detector(cursor, self.name, since=floor)
            if one.incident.close_reason != CloseReason.EXPECTATION_CHANGED
        ]
        still_open = [one for one in stored if one.state == "open"]
        starts = {(one.incident.host, one.incident.topic, one.incident.opened) for one in still_open}
        found = [
            one
            for one in tracker.incidents(since)
            if (one.closed or FOREVER) >= floor or (one.host, one.topic, one.opened) in starts
        ]
        if excusing:
            found += _excused(still_open, found, now)
        self._store.replace_incidents(self.name, stored, found)


def _excused(still_open: list[StoredIncident], found: list[Incident], now: Micros) -> list[Incident]:
    """Drift that is fixed by declaring it, or by moving the host, was real while it lasted. So it closes."""
    ends: dict[tuple[str, str], Micros] = {}
    for incident in found:
        for host in incident.hosts:
            ends[host, incident.topic] = max(incident.closed or FOREVER, ends.get((host, incident.topic), 0))
    closed = []
    for old in (stored.incident for stored in still_open):
        if all(ends.get((host, old.topic), -1) < old.opened for host in old.hosts):
            at = max(now, old.opened)
            impacts = [replace(impact, until=impact.until or at) for impact in old.impacts]
            closed.append(
                replace(
                    old,
                    closed=at,
                    impacts=impacts,
                    evidence=[*old.evidence, _EXCUSED],
                    close_reason=CloseReason.EXPECTATION_CHANGED,
                )
            )
    return closed
