"""Starts a collector on a fresh copy of a data folder for each line that opening the store runs, and kills it there.

The arguments are the data folder and a folder for the copies. The copy `whole` is killed once the store is open.
"""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

# Imported once here, and not in each child.
import fleetview_collector.app.server  # noqa: F401
from fleetview.main import main
from fleetview_collector.store.db.database import Database

TRACED = ("/store/db/", "/util/lockfile.py", "/util/folders.py")


def run_until(data, stop_at):
    """In a child process. It exits with 0 if the store opened before the line number `stop_at` among those it ran."""
    seen = set()

    def trace(frame, event, _):
        code = frame.f_code
        if not any(part in code.co_filename for part in TRACED):
            return None
        if event == "return" and code is Database.__init__.__code__:
            os._exit(0)
        if event == "line":
            seen.add((code.co_filename, frame.f_lineno))
            if len(seen) == stop_at:
                os.kill(os.getpid(), signal.SIGKILL)
        return trace

    threading.settrace(trace)
    sys.settrace(trace)
    try:
        main(["collector", "--data", str(data), "--listen", "127.0.0.1:0"])
    finally:
        os._exit(1)


def kill_at_each_line(source, copies):
    for number in range(1, 1000):
        data = shutil.copytree(source, copies / str(number))
        if not (child := os.fork()):
            run_until(data, number)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code != -signal.SIGKILL:
            data.rename(copies / "whole")
            return code
    return 1


if __name__ == "__main__":
    sys.exit(kill_at_each_line(Path(sys.argv[1]), Path(sys.argv[2])))
