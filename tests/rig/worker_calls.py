"""Functions for worker processes, which import them by name."""

import os
import signal
import threading
import time
from pathlib import Path


def fail_at_first(marker, how):
    """Gives the process's id, unless this is the first call with this marker."""
    if marker.exists():
        return os.getpid()
    marker.touch()
    return how()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    threading.Event().wait()


def die_while_answering():
    def die_once_the_answer_has_begun():
        # The answer's length goes first, in a write of its own.
        while written() == before:
            pass
        die()

    def written():
        with Path("/proc/self/io").open() as counts:
            return next(line for line in counts if line.startswith("wchar"))

    before = written()
    threading.Thread(target=die_once_the_answer_has_begun).start()
    return bytes(50 * 2**20)


def wait_for(started, released):
    started.touch()
    while not released.exists():
        time.sleep(0.01)
