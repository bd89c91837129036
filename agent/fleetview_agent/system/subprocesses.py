"""Work that may block: in a child process with a deadline, and repeated in a thread of its own."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import msgspec

log = logging.getLogger(__name__)

# A child stuck in the driver or on a dead mount survives SIGKILL. With this many left over, no other is started.
MAX_STUCK = 2

Result = TypeVar("Result")


class NoAnswer(Exception):
    def __init__(self, reason: str, timed_out: bool = False, faulted: bool = False) -> None:
        super().__init__(reason)
        # Faulted: native code crashed, as against Python failing or someone killing it.
        self.timed_out, self.faulted = timed_out, faulted


class SubprocessRunner:
    """Runs a module that reads JSON on standard input and answers with one last line of JSON."""

    def __init__(self, module: str) -> None:
        self._command = [sys.executable, "-P", "-m", module]
        self._stuck: list[subprocess.Popen[bytes]] = []

    def run(self, request: object, timeout: float, environment: Mapping[str, str] | None = None) -> Any:
        self._stuck = [child for child in self._stuck if child.poll() is None]
        if len(self._stuck) >= MAX_STUCK:
            raise NoAnswer("earlier tries are still stuck", timed_out=True)
        pipe = subprocess.PIPE
        try:
            child = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
            )
        except OSError as error:
            raise NoAnswer(f"cannot start a process: {error.strerror}") from None
        try:
            output, complaint = child.communicate(msgspec.json.encode(request), timeout)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            for stream in filter(None, (child.stdout, child.stderr)):
                stream.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
            self._stuck.append(child)
            raise NoAnswer(f"no answer within {timeout:.3g} s", timed_out=True) from None
        try:
            return msgspec.json.decode(output.strip().rpartition(b"\n")[2])
        except msgspec.DecodeError:
            last_words = complaint.decode(errors="replace").strip().rpartition("\n")[2][:200]
            faulted = -child.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
            reason = f"it crashed ({last_words or f'exit status {child.returncode}'})"
            raise NoAnswer(reason, faulted=faulted) from None


class PeriodicTask(Generic[Result]):
    """Calls `work` every `period` seconds, or sooner when asked. `finished` is called from its thread."""

    def __init__(self, work: Callable[[], Result], period: float, finished: Callable[[], None]) -> None:
        self._work, self._period, self._finished = work, period, finished
        self._asked = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._latest: tuple[Result, float] | None = None
        self._problem: str | None = None

    def ask(self) -> None:
        """The first call starts it."""
        self._asked.set()
        if not self._thread.is_alive():
            self._thread.start()

    def latest(self, patience: float) -> Result | None:
        """None before the first result, and once the work is `patience` seconds overdue."""
        if self._latest and time.monotonic() - self._latest[1] <= self._period + patience:
            return self._latest[0]
        return None

    def problem(self, patience: float) -> str | None:
        overdue = self._latest is not None and self.latest(patience) is None
        return self._problem or ("failed: its last look has not returned" if overdue else None)

    def _run(self) -> None:
        while True:
            self._asked.clear()
            try:
                self._latest, self._problem = (self._work(), time.monotonic()), None
            except Exception as error:
                if self._problem is None:
                    log.exception("A source failed")
                self._problem = f"failed: {error!r}"
            self._finished()
            # However often it is asked, it rests between runs.
            time.sleep(min(5, self._period / 4))
            self._asked.wait(self._period - min(5, self._period / 4))
