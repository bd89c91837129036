"""Runs the jobs when they are due. One that fails is named in `status`, and stops nothing else."""

import logging
import time

import duckdb

from fleetview_collector.evaluation.detectors.detector import Detector
from fleetview_collector.store.db.database import Database
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError, first_line
from fleetview_core.util.times import SECOND, Micros

log = logging.getLogger(__name__)

# However slow a job is, it rests this many times as long as it ran.
REST = 4
# One that is due every second would take that share of a large fleet's collector for good.
LONG_REST, LONGEST_REST_SECONDS = 60, 5


class Schedule:
    """One thread runs the jobs, in their order; any may read `failures` and `seconds`."""

    def __init__(self, database: Database, jobs: list[Detector]) -> None:
        self._cursor, self._jobs = database.cursor(), jobs
        self._due = {job.name: 0.0 for job in jobs}
        self.failures: dict[str, str] = {}
        # How long each job's latest run took.
        self.seconds: dict[str, float] = {}

    def run(self, upto: Micros, everything: bool) -> None:
        for job in self._jobs:
            started = time.monotonic()
            if not everything and started < self._due[job.name]:
                continue
            try:
                job.run(self._cursor, upto, times.now())
            except Exception as error:
                message = f"The {job.name} job fails: {first_line(error)}"
                if self.failures.get(job.name) != message:
                    # A full disk fails the commit, and is no bug to trace.
                    expected = isinstance(error, FleetviewError | duckdb.OperationalError | OSError)
                    log.error("%s", message, exc_info=None if expected else error)
                self.failures[job.name] = message
            else:
                self.failures.pop(job.name, None)
            took = self.seconds[job.name] = time.monotonic() - started
            self._due[job.name] = started + max(
                job.every / SECOND, (1 + REST) * took, min(LONG_REST * took, LONGEST_REST_SECONDS)
            )
