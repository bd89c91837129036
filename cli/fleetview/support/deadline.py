"""The hard timeout: `check` answers in time even when a file or a child process never does."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

from fleetview_agent.system.threads import in_thread

Result = TypeVar("Result")


class Guard:
    """Once work has been abandoned, leaving the block by `sys.exit` ends the process without waiting for it."""

    def __init__(self) -> None:
        self._abandoned = False

    def __enter__(self) -> "Guard":
        return self

    def run(self, work: Callable[[], Result], seconds: float) -> Result | None:
        """None if it took too long."""
        running = in_thread(work)
        if wait([running], seconds).done:
            return running.result()
        self._abandoned = True
        return None

    def __exit__(self, _kind: object, leaving: BaseException | None, _trace: object) -> None:
        if not (self._abandoned and isinstance(leaving, SystemExit)):
            return
        for listing in Path("/proc/self/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for child in listing.read_text().split():
                    os.kill(int(child), signal.SIGKILL)
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(int(leaving.code or 0))
