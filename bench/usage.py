"""The CPU time and memory of a program with all its processes."""

import contextlib
import os
import re
import threading
import time
from collections import Counter
from pathlib import Path

from tests.rig.programs import children

SAMPLE_SECONDS = 0.5
# A process or a thread may end while it is being read.
_ENDED = (FileNotFoundError, ProcessLookupError)


def family(pid):
    with contextlib.suppress(*_ENDED):
        return [pid, *(member for child in children(pid) for member in family(child))]
    return family(pid) if Path(f"/proc/{pid}").exists() else []


def cpu_seconds(pid):
    """Children that have ended count too."""
    return sum(_seconds(Path(f"/proc/{member}/stat"), with_ended=True) for member in family(pid))


def cpu_by_part(pid, thread_names):
    """By thread of the first process, and then by other process. A library's threads have no name."""
    parts = Counter()
    for task in Path(f"/proc/{pid}/task").iterdir():
        name = "main thread" if int(task.name) == pid else thread_names.get(int(task.name), "native threads")
        parts[name] += _seconds(task / "stat")
    for member in family(pid)[1:]:
        parts[f"process {member}"] = _seconds(Path(f"/proc/{member}/stat"), with_ended=True)
    parts["ended threads and processes"] = cpu_seconds(pid) - parts.total()
    return parts


def pss_mib(pid):
    """By process."""
    found = []
    for member in family(pid):
        with contextlib.suppress(*_ENDED):
            found += re.findall(r"^Pss: +(\d+)", Path(f"/proc/{member}/smaps_rollup").read_text(), re.MULTILINE)
    return [round(int(kib) / 1024) for kib in found]


class Memory:
    """Samples the PSS while it is open."""

    def __init__(self, pid):
        self._pid, self._samples, self._closed = pid, [], threading.Event()
        self._thread = threading.Thread(target=self._sample, daemon=True)

    def peak(self, since=0):
        found = max((sizes for at, sizes in self._samples if at >= since), key=sum, default=pss_mib(self._pid))
        return {"pss_mib": sum(found), "pss_mib_by_process": found}

    def _sample(self):
        while not self._closed.wait(SAMPLE_SECONDS):
            self._samples.append((time.monotonic(), pss_mib(self._pid)))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._thread.join()


def _seconds(stat, with_ended=False):
    with contextlib.suppress(*_ENDED):
        fields = stat.read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11 : 15 if with_ended else 13])) / os.sysconf("SC_CLK_TCK")
    return 0
