"""CPU time of one analysis round, by length of history: python -m bench.analysis_round [GPUS].

A round is the diagnosis and every detector, over a new minute of the simulated fleet, in which also one GPU falls off
the bus, five jobs crash and one host changes its kernel. The collector runs in this process, so that nothing else is
counted with a round, and its clock moves with the data.
"""

import asyncio
import json
import os
import statistics
import sys

from bench import old_fleet, usage
from bench.fleet import LargeFleet
from bench.site import PRESENT
from fleetview_collector.app.collector import Collector
from fleetview_collector.store.db.database import Database, scalar
from fleetview_core.config.settings import Settings
from fleetview_core.util.times import MINUTE

DAYS = (10, 365)
WARM_ROUNDS, ROUNDS = 2, 7


async def measure(gpus, data):
    clock, fleet, database, seconds = PRESENT, LargeFleet(gpus), Database(data), []
    collector, victims = Collector(database, Settings(), lambda: clock), fleet.healthy
    await collector.evaluation.catch_up()
    for _ in range(WARM_ROUNDS + ROUNDS):
        at, clock = clock, clock + MINUTE
        victims.pop().fall_off_the_bus(at)
        victims.pop().configure(at, {"kernel.release": "6.9"})
        for _ in range(5):
            victims.pop().crash(at)
        collector.writer.commit(fleet.pending() + fleet.played(at, clock))
        before = usage.cpu_seconds(os.getpid())
        await collector.evaluation.catch_up()
        seconds.append(usage.cpu_seconds(os.getpid()) - before)
    assert not collector.errors(), collector.errors()
    result = {
        "incidents": scalar(database.cursor(), "SELECT count(*) FROM incident"),
        "round_cpu_seconds": round(statistics.median(seconds[-ROUNDS:]), 2),
        "slowest": round(max(seconds[-ROUNDS:]), 2),
        "wall_seconds_by_detector": {
            name: round(run.seconds, 2) for name, run in collector.evaluation.last_runs.items()
        },
    }
    collector.close()
    database.close()
    return result


def main(gpus=16_384):
    costs = []
    for days in DAYS:
        with old_fleet.copied(gpus, days, old_fleet.WHOLE_HOUR) as site:
            result = asyncio.run(measure(gpus, site.data))
        print(json.dumps({"gpus": gpus, "history_days": days} | result), flush=True)
        costs.append(result["round_cpu_seconds"])
    print(json.dumps({"ratio": round(costs[1] / costs[0], 2)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
