"""The collector's three loops: group commit, each host's diagnosis, and the jobs. Each works in a thread of its own."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import duckdb
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.evaluation.detectors.anomalies import AnomalyDetector
from fleetview_collector.evaluation.detectors.correlated_outages import OutageDetector
from fleetview_collector.evaluation.detectors.detector import Workbench
from fleetview_collector.evaluation.detectors.drift import DriftDetector
from fleetview_collector.evaluation.detectors.identities import IdentityDetector
from fleetview_collector.evaluation.detectors.recurring_faults import RecurringFaultDetector
from fleetview_collector.evaluation.detectors.xids import XidDetector
from fleetview_collector.evaluation.hosts import ChangeSet, HostEvaluator
from fleetview_collector.evaluation.schedule import Schedule
from fleetview_collector.ingest.writer import Commit, Writer
from fleetview_collector.model.batch import IngestBatch
from fleetview_collector.model.refusals import Refusals
from fleetview_collector.reports.scheduler import ReportScheduler
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.samples.sealed import SetAside
from fleetview_collector.store.state import declarations
from fleetview_collector.store.state.audit_log import AuditLog
from fleetview_collector.store.state.incidents import IncidentStore
from fleetview_core.catalog.xids import XidTable
from fleetview_core.config.settings import Settings
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError, first_line

log = logging.getLogger(__name__)

# Requests that arrive within this many seconds of a commit share the next one.
COMMIT_EVERY = 0.3
MAX_WAITING_ROWS = 200_000
IDLE_ROUND_EVERY = 1.0
LONGEST_COMMIT_SECONDS, LONGEST_ROUND_SECONDS = 300, 1800
# The name of that loop, and the key of its complaint.
ALERTING = "alerting"
# Between rounds that no driver event calls for, analysis rests this many times as long as it worked.
ROUND_REST = 12


class Busy(Exception):
    """More is waiting to be written than the collector will hold."""


class NotStored(Exception):
    """The commit failed. Sending the same data again is safe."""


_Waiting = tuple[list[IngestBatch], "asyncio.Future[Commit]"]


class Pipeline:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._writer = Writer(database)
        self.registry = self._writer.registry
        declarations.apply(database.cursor(), self.registry, settings.pool, times.now())
        xids, audit_log = XidTable(settings.xid, settings.sxid), AuditLog(database.cursor())
        ledger = IncidentStore(database.cursor(), audit_log)
        self.analyst = HostEvaluator(database, self.registry, ledger, audit_log, settings, times.now())
        self.bench = bench = Workbench(
            xids, self.registry, audit_log, self.analyst.configurations, settings, ledger, self.analyst
        )
        self.drift = DriftDetector(bench)
        self.reports = ReportScheduler(bench, self.drift, database.folder)
        self.jobs = Schedule(
            database,
            [
                IdentityDetector(bench),
                OutageDetector(bench),
                XidDetector(bench),
                RecurringFaultDetector(bench),
                self.drift,
                AnomalyDetector(bench),
                self.reports,
            ],
        )
        self._job_thread = ThreadPoolExecutor(1, "jobs")
        self._write_thread, self._analysis_thread = ThreadPoolExecutor(1, "writer"), ThreadPoolExecutor(1, "analyst")
        self._waiting: list[_Waiting] = []
        self._waiting_rows = 0
        self._has_waiting, self._has_events = asyncio.Event(), asyncio.Event()
        # After some failures, such as of a checkpoint, DuckDB takes nothing more until it is opened again.
        self.is_down = asyncio.Event()
        self._round_lock = asyncio.Lock()
        self._news = ChangeSet(self._writer.last_arrival, changed=set(self.registry.hosts.values()))
        self._errors: dict[str, str] = {}
        # What else `status` should say is wrong, each under a key of its owner's choosing.
        self.complaints: dict[str, str] = {}
        self.refusals = Refusals()
        # By name: the background loops that have ended with an error.
        self.dead_loops: dict[str, str] = {}
        self._committing_since: float | None = None
        self._diagnosing_since: float | None = None

    @property
    def errors(self) -> list[str]:
        """All that `status` tells of the collector itself."""
        return [*self.faults, *self.setbacks, *self.complaints.values(), *self.refusals.lines(times.now())]

    @property
    def faults(self) -> list[str]:
        """What keeps the collector from noticing a broken GPU."""
        failing, is_stuck = len(self.analyst.failures), _since(self._diagnosing_since) > LONGEST_ROUND_SECONDS
        return [
            *self.needs_restart,
            *self._errors.values(),
            *[f"The diagnosis of {failing:,} hosts fails"] * (failing > 1 and 2 * failing >= len(self.registry.hosts)),
            *[f"A diagnosis has not finished in {LONGEST_ROUND_SECONDS // 60} minutes"] * is_stuck,
        ]

    @property
    def cannot_alert(self) -> str | None:
        return self.dead_loops.get(ALERTING) or self.complaints.get(ALERTING)

    @property
    def needs_restart(self) -> list[str]:
        is_stuck = _since(self._committing_since) > LONGEST_COMMIT_SECONDS
        stuck = f"A commit has not finished in {LONGEST_COMMIT_SECONDS // 60} minutes"
        return [*self.dead_loops.values(), *[stuck] * is_stuck]

    @property
    def setbacks(self) -> list[str]:
        """The parts of analysis that fail while the rest goes on."""
        failures = list(self.analyst.failures.items())
        return [
            *self.jobs.failures.values(),
            *(f"The diagnosis of {host} fails: {error}" for host, error in failures[:5]),
        ]

    async def store(self, batches: list[IngestBatch]) -> Commit:
        """Returns once the deliveries are durable."""
        if "commit" in self.dead_loops:
            raise NotStored(self.dead_loops["commit"])
        rows = sum(batch.size for batch in batches)
        if self._waiting_rows and self._waiting_rows + rows > MAX_WAITING_ROWS:
            raise Busy
        done: asyncio.Future[Commit] = asyncio.get_running_loop().create_future()
        self._waiting.append((batches, done))
        self._waiting_rows += rows
        self._has_waiting.set()
        return await done

    async def in_writers_thread(self, change: Callable[[Cursor], None]) -> None:
        await asyncio.get_running_loop().run_in_executor(self._write_thread, change, self._writer.cursor)

    async def analyze(self) -> int:
        """Analyses everything acknowledged so far, and returns the number of hosts diagnosed."""
        noted = self.bench.logbook.revision
        diagnosed = await self.diagnose()
        await self._run_jobs(everything=True)
        # A job's note changes a diagnosis, which the jobs read in turn.
        if self.analyst.requested or self.bench.logbook.revision != noted:
            await self.diagnose()
            await self._run_jobs(everything=True)
        return diagnosed

    async def reconsider(self, hosts: list[str]) -> None:
        """After an operator's word on these hosts."""
        self.analyst.requested.extend(self.registry.hosts[name] for name in hosts if name in self.registry.hosts)
        await self.diagnose(thorough=False)

    async def diagnose(self, thorough: bool = True) -> int:
        async with self._round_lock:
            now = times.now()
            news, self._news = self._news, ChangeSet(self._news.upto)
            self.analyst.with_events.clear()
            self._diagnosing_since = time.monotonic()
            try:
                run = asyncio.get_running_loop().run_in_executor(
                    self._analysis_thread, self.analyst.run, news, now, thorough
                )
                diagnosed = await run
            except Exception as error:
                self._news.changed |= news.changed | news.read
                self._news.reaches_back(news.earliest)
                self._failed("analysis", f"Analysis fails: {first_line(error)}", error)
                raise
            finally:
                self._diagnosing_since = None
            self._errors.pop("analysis", None)
            return diagnosed

    async def commit_forever(self) -> None:
        while True:
            await self._has_waiting.wait()
            self._has_waiting.clear()
            started, waiting, self._waiting = time.monotonic(), self._waiting, []
            # An import is told how much of it was new, so it commits alone.
            live = [entry for entry in waiting if not entry[0][0].imported]
            for group in (live, *([entry] for entry in waiting if entry[0][0].imported)):
                self._committing_since = time.monotonic()
                await self._commit(group)
            self._committing_since = None
            self._waiting_rows -= sum(batch.size for batches, _ in waiting for batch in batches)
            # Pausing gathers a larger group, which is worth it only where there are many senders.
            if len(live) > 1:
                await asyncio.sleep(COMMIT_EVERY - (time.monotonic() - started))

    async def diagnose_forever(self) -> None:
        while True:
            self._has_events.clear()
            started = time.monotonic()
            with contextlib.suppress(Exception):
                await self.diagnose(thorough=False)
            took = time.monotonic() - started
            await asyncio.sleep(min(took, 0.5))
            # Driver events cut the pause short.
            with contextlib.suppress(TimeoutError):
                # Not wait_for, which in Python 3.11 can swallow the cancellation that stops the collector.
                async with asyncio.timeout(min(max(IDLE_ROUND_EVERY, ROUND_REST * took), 5)):
                    await self._has_events.wait()

    async def run_jobs_forever(self) -> None:
        while True:
            await asyncio.sleep(IDLE_ROUND_EVERY)
            # The jobs read what the diagnosis leaves.
            if self.analyst.settled is not None:
                await self._run_jobs(everything=False)

    def close(self) -> None:
        self._job_thread.shutdown(cancel_futures=True)
        self._write_thread.shutdown()
        self._analysis_thread.shutdown()
        with contextlib.suppress(duckdb.Error):
            self.analyst.close()

    async def _run_jobs(self, everything: bool) -> None:
        await asyncio.get_running_loop().run_in_executor(self._job_thread, self.jobs.run, self._news.upto, everything)

    async def _commit(self, group: list[_Waiting]) -> None:
        if not group:
            return
        batches = [batch for request, _ in group for batch in request]
        try:
            commit = await asyncio.get_running_loop().run_in_executor(self._write_thread, self._writer.commit, batches)
        except FleetviewError as refusal:
            # Raised only for imports, which commit alone.
            _answer(group, refusal)
            return
        except Exception as error:
            if len(group) > 1 and not isinstance(error, duckdb.OperationalError | duckdb.FatalException | OSError):
                # One request's data must not keep the others out.
                for entry in group:
                    await self._commit([entry])
                return
            self._failed("commit", f"Cannot store data: {first_line(error)}", error)
            _answer(group, NotStored(first_line(error)))
            return
        self._errors.pop("commit", None)
        self._news.upto = commit.arrived
        self._news.read |= commit.read
        self._news.changed |= commit.changed
        self._news.reaches_back(commit.earliest)
        if commit.with_events:
            self.analyst.with_events.extend((host, commit.earliest[host]) for host in commit.with_events)
            self._has_events.set()
        _answer(group, commit)

    def _failed(self, job: str, message: str, error: Exception) -> None:
        if isinstance(error, duckdb.FatalException):
            self.is_down.set()
        if self._errors.get(job) != message:
            log.error("%s", message, exc_info=None if isinstance(error, duckdb.Error | OSError | SetAside) else error)
        self._errors[job] = message


def _since(started: float | None) -> float:
    return 0 if started is None else time.monotonic() - started


def _answer(group: list[_Waiting], outcome: Commit | Exception) -> None:
    """A sender that has given up is not told, though its data is stored."""
    for done in (done for _, done in group if not done.cancelled()):
        if isinstance(outcome, Exception):
            done.set_exception(outcome)
        else:
            done.set_result(outcome)
