"""Runs pure functions in worker processes, where they share neither the collector's interpreter lock nor its fate."""

import asyncio
import logging
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from fleetview_collector.evaluation import worker_setup
from fleetview_collector.model.health import Health, Level, Stopping
from fleetview_core.util.errors import FleetviewError, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

# In seconds. The deadline is generous, because a busy collector leaves a worker a quarter of a core.
DEADLINE, IDLE_FOR, REPORTED_FOR = 600.0, 180.0, 900.0
_DEATH, _NO_WORKER = "worker death", "no worker"


class WorkerError(FleetviewError):
    """A call has no result, through no fault of the function's."""


class _Worker:
    """A pool of one process, because the death of any process breaks a whole pool. Its user holds `turn`."""

    def __init__(self) -> None:
        self.turn, self.last_used = threading.Lock(), 0.0
        self.pool: ProcessPoolExecutor | None = None
        self.process: multiprocessing.process.BaseProcess | None = None

    def started(self) -> ProcessPoolExecutor:
        if self.pool is None:
            # Unlike a forked process, a spawned one holds none of the collector's sockets, locks or memory.
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), worker_setup.prepare)
            # The worker inherits this mask. Ctrl-C and systemd signal every process, and only the collector should act.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
            try:
                pool.submit(int)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            # While this end is open too, the pool waits for ever for the rest of a killed worker's result (bpo-22393).
            pool._result_queue._writer.close()  # type: ignore[attr-defined]
            self.pool, (self.process,) = pool, pool._processes.values()
        return self.pool

    def kill(self) -> None:
        if process := self.process:
            process.kill()

    def end(self) -> int:
        """Returns the process's exit code."""
        pool, process = self.pool, self.process
        self.kill()
        self.pool = self.process = None
        if pool:
            pool.shutdown()
        return (process and process.exitcode) or 0


# They belong to the process, so that a collector that is opened again finds them started.
_QUICK, _LONG = _Worker(), _Worker()


class Workers:
    """There is one worker for quick calls and one for long calls. Each starts when needed, and ends when long idle."""

    def __init__(self, health: Health) -> None:
        self._health, self._lock = health, threading.Lock()
        self._busy: set[_Worker] = set()
        self._is_closed, self._last_death = False, 0.0
        self.deaths = 0

    def run(self, function: Callable[..., T], *arguments: Any, long: bool = False, deadline: float = DEADLINE) -> T:
        """Blocks until the function has returned or raised. It may run twice, and all that it takes and gives is
        pickled. A call that may take more than a second is `long`, and keeps only other long calls waiting."""
        worker = _LONG if long else _QUICK
        with worker.turn:
            try:
                for _ in range(2):
                    if not (pool := self._take(worker)):
                        return function(*arguments)
                    try:
                        future = pool.submit(function, *arguments)
                        if isinstance(error := future.exception(deadline), BrokenProcessPool):
                            raise error
                    except BrokenProcessPool:
                        fate = self._died(_fate(worker.end()))
                    except TimeoutError:
                        worker.end()
                        fate = self._died(f"did not answer in {deadline:g} s")
                    else:
                        return future.result()
                raise WorkerError(f"Two worker processes in a row failed. The second {fate}.")
            finally:
                self._busy.discard(worker)
                worker.last_used = time.monotonic()

    async def run_forever(self) -> None:
        while True:
            await asyncio.sleep(1)
            await asyncio.to_thread(self.tend, time.monotonic())

    def tend(self, now: float) -> None:
        """Deals with workers that have died or been idle between calls. `now` is on the monotonic clock."""
        for worker in (_QUICK, _LONG):
            if worker.turn.acquire(blocking=False):
                try:
                    self._clear_if_dead(worker)
                    if now - worker.last_used > IDLE_FOR:
                        worker.end()
                finally:
                    worker.turn.release()
        with self._lock:
            if now - self._last_death > REPORTED_FOR:
                self._health.report(_DEATH, None)

    def close(self) -> None:
        """Fails the calls in progress, and all later ones."""
        with self._lock:
            self._is_closed = True
            for worker in list(self._busy):
                worker.kill()

    def _take(self, worker: _Worker) -> ProcessPoolExecutor | None:
        self._clear_if_dead(worker)
        with self._lock:
            self._refuse_if_closed()
            self._busy.add(worker)
            try:
                pool = worker.started()
            except (OSError, NotImplementedError) as error:
                self._health.report(_NO_WORKER, f"Analysis runs without worker processes: {first_line(error)}")
                return None
        self._health.report(_NO_WORKER, None)
        return pool

    def _clear_if_dead(self, worker: _Worker) -> None:
        if worker.process and not worker.process.is_alive():
            self._died(_fate(worker.end()))

    def _died(self, fate: str) -> str:
        with self._lock:
            self._refuse_if_closed()
            self.deaths, self._last_death = self.deaths + 1, time.monotonic()
            message = f"A worker process {fate}. A new one takes over its work."
            self._health.report(_DEATH, message, Level.INFO, quiet=True)
        log.warning("%s", message)
        return fate

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise Stopping("The collector is stopping.")


def _fate(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"ended with signal {-exit_code}" if exit_code < 0 else f"ended with exit status {exit_code}"
