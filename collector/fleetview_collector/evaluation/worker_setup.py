"""What a worker process does first. It imports little, so that a worker holds only what its calls need."""

import contextlib
import multiprocessing
import os
import threading
from pathlib import Path

NICENESS = 5


def prepare() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # The libraries would start a thread for each core, each with memory of its own.
    os.environ.update(POLARS_MAX_THREADS="1", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    with contextlib.suppress(OSError):
        os.nice(NICENESS)
    # When memory runs out, the kernel should end a worker and not the collector.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
