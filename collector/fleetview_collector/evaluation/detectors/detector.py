"""What a detector is."""

from typing import Protocol, runtime_checkable

from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.evaluation.backlog import Backlog
from fleetview_collector.store.db.feed import ChangeKind, Changes
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_core.util.times import Micros


class Detector(Protocol):
    # Names it in `status`, in `/metrics` and in the change feed, and marks its incidents.
    name: str
    every: Micros

    @property
    def reads(self) -> tuple[ChangeKind, ...]:
        """The kinds of change that it is given."""

    def run(self, cursor: Cursor, fleet: FleetSnapshot, changes: Changes, now: Micros) -> None:
        """After a failure or a crash it is given the same changes again. It writes only by commands to the store."""


@runtime_checkable
class Replaying(Protocol):
    """A detector whose `run` deals with the present, and leaves the past in a backlog."""

    @property
    def backlog(self) -> Backlog:
        """The pieces that are left."""

    def replay(self, cursor: Cursor, fleet: FleetSnapshot, now: Micros) -> None:
        """Goes over the newest piece."""
