"""Runs the hosts' diagnoses and the detectors, each in a thread of its own."""

import asyncio
import contextlib
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import duckdb

from fleetview_collector.evaluation import hosts
from fleetview_collector.evaluation.hosts import HostEvaluator
from fleetview_collector.evaluation.schedule import Schedule
from fleetview_collector.model.health import Health, Level
from fleetview_collector.store.db.feed import ChangeKind
from fleetview_collector.store.snapshot import FleetSnapshot
from fleetview_collector.store.store import Store

IDLE_ROUND_EVERY = 1.0
LONGEST_ROUND_SECONDS = 1800
# Between rounds that no driver event calls for, the diagnosis rests this many times as long as it worked.
ROUND_REST = 12
MOST_FAILING_HOSTS_NAMED = 5


class Evaluation:
    """Its methods are for the event loop."""

    def __init__(self, store: Store, health: Health, evaluator: HostEvaluator, schedule: Schedule) -> None:
        self._store, self._health, self._evaluator, self.schedule = store, health, evaluator, schedule
        self._diagnosis_thread = ThreadPoolExecutor(1, "diagnosis")
        self._detector_thread = ThreadPoolExecutor(1, "detectors")
        self._has_events = asyncio.Event()

    @property
    def consumers(self) -> dict[str, Collection[ChangeKind]]:
        """Of the change feed, each with the changes that it reads."""
        return {hosts.CONSUMER: hosts.READS, **{one.name: one.reads for one in self.schedule.detectors}}

    def hurry(self) -> None:
        """Cuts the pause before the next diagnosis short."""
        self._has_events.set()

    async def diagnose(self, thorough: bool = False) -> int:
        """Returns the number of hosts diagnosed."""
        return await asyncio.get_running_loop().run_in_executor(self._diagnosis_thread, self._round, thorough)

    async def catch_up(self) -> int:
        """Evaluates everything acknowledged so far, and returns the number of hosts diagnosed."""
        began, diagnosed = self._store.snapshot.position, await self.diagnose(thorough=True)
        await self._run_detectors(everything=True)
        # A renamed host or a moved card calls for another diagnosis, which the detectors read in turn.
        if await asyncio.get_running_loop().run_in_executor(
            self._diagnosis_thread, self._evaluator.has_requests, began
        ):
            await self.diagnose(thorough=True)
            await self._run_detectors(everything=True)
        return diagnosed

    async def diagnose_forever(self) -> None:
        while True:
            self._has_events.clear()
            started = time.monotonic()
            with contextlib.suppress(Exception):
                await self.diagnose()
            took = time.monotonic() - started
            await asyncio.sleep(min(took, 0.5))
            with contextlib.suppress(TimeoutError):
                # Not wait_for, which in Python 3.11 can swallow the cancellation that stops the collector.
                async with asyncio.timeout(min(max(IDLE_ROUND_EVERY, ROUND_REST * took), 5)):
                    await self._has_events.wait()

    async def detect_forever(self) -> None:
        while True:
            await asyncio.sleep(IDLE_ROUND_EVERY)
            # The detectors read what the diagnosis leaves.
            if self._store.snapshot.is_evaluated:
                await self._run_detectors(everything=False)

    def close(self) -> None:
        self._detector_thread.shutdown(cancel_futures=True)
        self._diagnosis_thread.shutdown(cancel_futures=True)
        with contextlib.suppress(duckdb.Error):
            self._evaluator.close()

    async def _run_detectors(self, everything: bool) -> None:
        await asyncio.get_running_loop().run_in_executor(self._detector_thread, self.schedule.run, everything)

    def _round(self, thorough: bool) -> int:
        try:
            with self._health.deadline("A diagnosis", LONGEST_ROUND_SECONDS, Level.FAULT):
                diagnosed = self._evaluator.run(thorough)
        except Exception as error:
            self._health.failed("analysis", "Analysis fails:", error, Level.FAULT)
            raise
        self._health.report("analysis", None)
        if diagnosed:
            self._report_failing_hosts(self._store.snapshot)
        return diagnosed

    def _report_failing_hosts(self, fleet: FleetSnapshot) -> None:
        lines = [f"The diagnosis of {name} fails: {one.error}" for name, one in fleet.evaluations.items() if one.error]
        is_widespread = len(lines) > 1 and 2 * len(lines) >= len(fleet.registry.hosts)
        self._health.report(
            "hosts", f"The diagnosis of {len(lines):,} hosts fails" if is_widespread else None, Level.FAULT
        )
        for number in range(MOST_FAILING_HOSTS_NAMED):
            self._health.report(f"host {number}", lines[number] if number < len(lines) else None, Level.DEGRADED)
