"""Lets a detector that looks across the fleet go over the past a week at a time."""

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model.incidents import Incident
from fleetview_analysis.model.periods import Period
from fleetview_collector.evaluation.backlog import Backlog
from fleetview_collector.store.state import incidents
from fleetview_collector.store.state.incidents import StoredIncident
from fleetview_collector.store.store import Store
from fleetview_core.util.times import DAY, FOREVER, Micros

WEEK = 7 * DAY
# A change this near to the fleet's newest reading is dealt with at once.
PRESENT = DAY


class PastWeeks(Backlog):
    """An incident belongs to the week in which it closed."""

    def defer(self, cursor: Cursor, since: Micros, latest: Micros) -> Micros:
        """Takes on what lies before the present, and returns the time from which the caller deals with the rest."""
        edge, since = latest - PRESENT, 0 if self.is_outdated else since
        self.add_weeks(incidents.weeks_with_any(cursor, since, edge, WEEK) if since < edge else [])
        return max(since, edge)

    def add_weeks(self, times: list[Micros]) -> None:
        self.add({str(at // WEEK): at // WEEK * WEEK for at in times})

    @property
    def next_week(self) -> Period:
        (start,) = self.newest(1).values()
        return start, start + WEEK

    def finish(self, store: Store, detector: str, stored: list[StoredIncident], found: list[Incident]) -> None:
        """Saves what closed in the next week. Both lists may hold incidents that went on past it."""
        since, until = self.next_week
        later = [one for one in found if (one.closed or FOREVER) >= until]
        # An operator closed these before their end.
        resolved = [one for one in stored if store.snapshot.audit_log.resolution(one.id)]
        going_on = {one.id for one in incidents.reconcile(resolved, later) if not one.retracted}
        store.replace_incidents(
            detector,
            [one for one in stored if (one.incident.closed or FOREVER) < until and one.id not in going_on],
            [one for one in found if since <= (one.closed or FOREVER) < until],
        )
        self.remove([str(since // WEEK)])
