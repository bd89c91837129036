"""Runs tasks in local processes or on a Dask cluster. A worker that dies costs time, and changes no result."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import Any, TypeVar

from fleetview_core import __version__
from fleetview_core.util.errors import FleetviewError, first_line

MOST_PROCESSES, ATTEMPTS = 8, 3
CONNECT_SECONDS, NO_WORKER_SECONDS = 10, 120

Result = TypeVar("Result")
Task = Callable[[], Result]
# What is being done, how many of its tasks are done, and how many there are.
Progress = Callable[[str, int, int], None]


class Workers:
    def __init__(self, scheduler: str | None = None, progress: Progress = lambda *_: None) -> None:
        self._scheduler, self._progress = scheduler, progress
        self._cleanup = contextlib.ExitStack()
        self._pool: futures.ProcessPoolExecutor | None = None
        self._client: Any = None

    def run(self, label: str, tasks: Sequence[Task[Result]], is_light: bool = False) -> list[Result]:
        """The results are in the tasks' order. Light work is done before a new process could start."""
        if self._scheduler:
            finished = self._on_dask(label, tasks)
        elif is_light or len(tasks) < 2:
            finished = ((number, task()) for number, task in enumerate(tasks))
        else:
            finished = self._in_processes(tasks)
        results: dict[int, Result] = {}
        self._progress(label, 0, len(tasks))
        for number, result in finished:
            results[number] = result
            self._progress(label, len(results), len(tasks))
        return [results[number] for number in range(len(tasks))]

    def close(self) -> None:
        self._stop_processes()
        self._cleanup.close()

    def _in_processes(self, tasks: Sequence[Task[Result]]) -> Iterator[tuple[int, Result]]:
        left = dict(enumerate(tasks))
        for _ in range(ATTEMPTS):
            self._pool = self._pool or futures.ProcessPoolExecutor(
                min(MOST_PROCESSES, os.cpu_count() or 1), multiprocessing.get_context("spawn"), _follow_parent
            )
            with contextlib.suppress(futures.BrokenExecutor):
                running = {self._pool.submit(task): number for number, task in left.items()}
                for done in futures.as_completed(running):
                    yield running[done], done.result()
                    del left[running[done]]
                return
            self._stop_processes()
        raise FleetviewError("Worker processes keep dying. Is this machine short of memory? Try fewer --hosts.")

    def _stop_processes(self) -> None:
        if self._pool:
            for process in list((self._pool._processes or {}).values()):
                process.kill()
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def _on_dask(self, label: str, tasks: Sequence[Task[Result]]) -> Iterator[tuple[int, Result]]:
        import distributed

        client = self._connected()
        running = {
            client.submit(_remote(), pickle.dumps(task), __version__, pure=False): number
            for number, task in enumerate(tasks)
        }
        staffed = time.monotonic()
        try:
            while running:
                with contextlib.suppress(TimeoutError), client.as_current():
                    distributed.wait(list(running), timeout=1, return_when="FIRST_COMPLETED")  # type: ignore[no-untyped-call]
                for done in [future for future in running if future.done()]:
                    # Its worker may die between finishing and handing over, and then it runs again.
                    with contextlib.suppress(TimeoutError):
                        yield running[done], pickle.loads(done.result(timeout=5))
                        del running[done]
                if client.nthreads():
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > NO_WORKER_SECONDS:
                    raise FleetviewError(f"The Dask scheduler has had no worker for {NO_WORKER_SECONDS} s.")
                else:
                    self._progress(f"{label} (waiting for a Dask worker)", len(tasks) - len(running), len(tasks))
        except FleetviewError:
            raise
        except distributed.KilledWorker:
            raise FleetviewError("One task keeps killing its Dask worker. Give each worker more memory.") from None
        except futures.CancelledError:
            raise FleetviewError(f"The Dask scheduler at {self._scheduler} went away.") from None
        except Exception as error:
            why = first_line(error) or type(error).__name__
            raise FleetviewError(f"The Dask cluster at {self._scheduler} failed: {why}") from None

    def _connected(self) -> Any:
        import distributed

        if self._client is None:
            if not re.fullmatch(r"((tcp|tls|wss?)://)?[^/]+:[0-9]{1,5}/?", self._scheduler or ""):
                raise FleetviewError(f"{self._scheduler!r} is not a Dask scheduler's address, such as tcp://head:8786.")
            # Its own errors come with tracebacks, and are told here in a sentence.
            self._cleanup.callback(logging.disable, logging.root.manager.disable)
            logging.disable()

            class Client(distributed.Client):
                def __del__(self) -> None:
                    """After a failed start, the original hangs and prints a traceback."""

            try:
                client = Client(self._scheduler, timeout=CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
            except Exception as error:
                why = first_line(error) if isinstance(error, OSError) else "something else is on that port."
                raise FleetviewError(f"No Dask scheduler answers at {self._scheduler}: {why}") from None
            self._client = self._cleanup.enter_context(client)
        return self._client


def _remote() -> Callable[[bytes, str], bytes]:
    """Nested, so that it travels by value: the scheduler needs no fleetview, and a worker can say that it has none."""

    def fleetview(task: bytes, version: str) -> bytes:
        try:
            from fleetview_core import __version__ as own
        except ImportError:
            own = "not installed"
        if own != version:
            raise RuntimeError(f"a worker needs fleetview[cluster] {version}, and its fleetview is {own}.")
        return pickle.dumps(pickle.loads(task)())

    return fleetview


def _follow_parent() -> None:
    """Ctrl-C is the parent's to answer, and a worker must not outlive it."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
