"""Runs first in each Python process of a benchmark's site: sets its clock, and notes its threads' names."""

import os
import sys
import threading
import time

_real_ns = time.time_ns
# At that real time the clock showed this time, and it runs so many times slower than the real one.
_REAL, _SHOWN, _SLOWER = map(int, os.environ["BENCH_CLOCK"].split())
time.time_ns = lambda: _SHOWN + (_real_ns() - _REAL) // _SLOWER
time.time = lambda: time.time_ns() / 1e9


def _note_name(*_):
    sys.setprofile(None)
    with open(os.environ["BENCH_THREADS"], "a") as file:  # noqa: PTH123
        file.write(f"{threading.get_native_id()} {threading.current_thread().name}\n")


threading.setprofile(_note_name)
