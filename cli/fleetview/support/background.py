"""The collector and agent that `up` and `demo` run behind the dashboard."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from fleetview_core.util.errors import FleetviewError

START_SECONDS = 60
_PR_SET_PDEATHSIG = 1


class BackgroundCommand:
    def __init__(self, name: str, process: subprocess.Popen[bytes], log: Path, start: int) -> None:
        self._name, self._process, self._log, self._start = name, process, log, start

    def wait_for(self, pattern: str) -> re.Match[str]:
        """Waits until its log matches. If it ends first, its last error is the reason given."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            ended = self._process.poll() is not None
            logged = self._log.read_bytes()[self._start :].decode(errors="replace")
            if found := re.search(pattern, logged):
                return found
            if ended or time.monotonic() > deadline:
                reason = logged.strip().rpartition("Error: ")[2] or f"see {self._log}"
                raise FleetviewError(f"The {self._name} did not start: {reason}")
            time.sleep(0.05)

    def url(self) -> str:
        return self.wait_for(r"Listening on (\S+);")[1]


@contextlib.contextmanager
def running(
    arguments: list[str], log: Path, environment: Mapping[str, str] = os.environ
) -> Iterator[BackgroundCommand]:
    try:
        log.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        output = log.open("ab")
    except OSError as error:
        raise FleetviewError(f"Cannot write {log}: {error.strerror}.") from None
    with output:
        start = output.tell()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fleetview", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
    try:
        yield BackgroundCommand(arguments[0], process, log, start)
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(15)
        process.kill()


def exit_on_signals() -> None:
    """Makes a closed terminal or a `kill` stop the background commands too, and remove a demo's data."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
