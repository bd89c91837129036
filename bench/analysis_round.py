"""CPU time of one analysis round, by length of history: python -m bench.analysis_round [HOSTS].

A round is the diagnosis and every detector, over a minute of new full readings from each simulated host, in which one
GPU falls off the bus, five jobs crash and one host changes its kernel. The collector's clock moves with the data.
In the last run the data is a backlog instead, which makes every host's diagnosis due in every round.
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from bench.fleet import LargeFleet
from fleetview_collector.app.collector import Collector
from fleetview_collector.store.db.database import Database, scalar
from fleetview_core.config.settings import Settings
from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR, MINUTE

# Days of history, and whether the data is a backlog.
RUNS = ((10, False), (100, False), (10, True))
WARM_MINUTES, ROUNDS = 35, 5


async def measure(hosts, days, backlog, folder):
    start = clock = times.from_iso("2026-03-01T00:00:00Z")
    fleet, database = LargeFleet(hosts), Database(folder)
    collector = Collector(database, Settings(), lambda: start + DAY if backlog else clock)
    committing = asyncio.create_task(collector.queue.run_forever())
    await collector.queue.put(fleet.described(start - days * DAY))
    for day in range(start - days * DAY, start, 5 * DAY):
        await collector.queue.put(fleet.old_readings(day, day + 5 * DAY, 12 * HOUR))
        await collector.queue.put(fleet.trouble(day, day + 5 * DAY))
    seconds = []
    for minute in range(WARM_MINUTES + ROUNDS):
        at = start + minute * MINUTE
        clock = at + MINUTE
        await collector.queue.put(fleet.minute(at))
        if minute >= WARM_MINUTES:
            fleet.hosts[minute].xid(at, 1, 79, "pid=7, name=python, GPU has fallen off the bus.")
            for host in fleet.hosts[minute * 5 % hosts :][:5]:
                host.xid(at, 0, 13, f"pid=7, name={host.name}, Out Of Range Address")
            fleet.hosts[-minute].pending.snapshots.append(Snapshot(Topic.CONFIG, "", at, {"kernel.release": "6.9"}))
            await collector.queue.put(fleet.pending())
        if minute >= WARM_MINUTES - 2:
            before = time.process_time()
            await collector.evaluation.catch_up()
            seconds.append(time.process_time() - before)
    assert not collector.errors(), collector.errors()
    result = {
        "gpus": hosts * 8,
        "history_days": days,
        "backlog": backlog,
        "incidents": scalar(database.cursor(), "SELECT count(*) FROM incident"),
        "round_cpu_seconds": round(statistics.median(seconds[-ROUNDS:]), 2),
        "slowest": round(max(seconds[-ROUNDS:]), 2),
        "first_analysis_cpu_seconds": round(seconds[0], 1),
        "wall_seconds_by_detector": {
            name: round(run.seconds, 2) for name, run in collector.evaluation.last_runs.items()
        },
    }
    committing.cancel()
    collector.close()
    database.close()
    return result


if __name__ == "__main__":
    for run in RUNS:
        with tempfile.TemporaryDirectory() as data:
            print(json.dumps(asyncio.run(measure(int(sys.argv[1]) if sys.argv[1:] else 2048, *run, Path(data)))))
