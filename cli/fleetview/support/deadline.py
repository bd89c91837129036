"""The hard timeout: `check` answers in time even when a file or a child process never does."""

import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")


class Guard:
    """Once work has been abandoned, leaving the block by `sys.exit` ends the process without waiting for it."""

    def __init__(self) -> None:
        self._abandoned = False

    def __enter__(self) -> "Guard":
        return self

    def run(self, work: Callable[[], Result], seconds: float) -> Result | None:
        """None if it took too long."""
        answers: queue.SimpleQueue[Result | Exception] = queue.SimpleQueue()

        def attempt() -> None:
            try:
                answers.put(work())
            except Exception as error:
                answers.put(error)

        threading.Thread(target=attempt, daemon=True).start()
        try:
            answer = answers.get(timeout=seconds)
        except queue.Empty:
            self._abandoned = True
            return None
        if isinstance(answer, Exception):
            raise answer
        return answer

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
