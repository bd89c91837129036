"""A whole hour's seal, with the simulated fleet still reporting: python -m bench.hourly_seal [GPUS].

The hour is written straight into the store and analysed there, as it would have been minute by minute.
"""

import asyncio
import gc
import json
import sys
import tempfile
import time

import numpy as np

from bench.fleet import LargeFleet
from bench.ingest import WARM_UP_SECONDS, current_requests, sealed_files
from bench.senders import Senders
from fleetview_collector.app.collector import Collector
from fleetview_collector.store.db.database import Database
from fleetview_core.config.settings import Settings
from fleetview_core.model import wire
from fleetview_core.util import times
from fleetview_core.util.times import HOUR, MINUTE
from tests.faults.sites import FaultSite
from tests.rig.programs import cpu_seconds, peak_mib

LONGEST_SECONDS = 900
ONLY_WHEN_ASKED = "from fleetview_collector.app import housekeeping; housekeeping.QUIET = 2**60"


async def fill(data, fleet, start):
    database = Database(data)
    collector = Collector(database, Settings())
    committing = asyncio.create_task(collector.queue.run_forever())
    await collector.queue.put(fleet.described(start))
    for minute in range(60):
        await collector.queue.put(fleet.minute(start + minute * MINUTE))
    await collector.evaluation.catch_up()
    committing.cancel()
    collector.close()
    database.close()


async def measure(site, senders, requests):
    process = site.collector.process

    def window():
        time.sleep(2 * WARM_UP_SECONDS)
        senders.wait_until_caught_up()
        assert not sealed_files(site), "the collector sealed during the warm-up"
        began, cpu, first = time.monotonic(), cpu_seconds(process), len(senders.waits)
        readings = site.client.seal()["readings"]
        return {
            "readings": readings,
            "seconds": round(time.monotonic() - began),
            "cpu_seconds": round(cpu_seconds(process) - cpu),
            "ack_ms": {f"p{n}": round(1000 * np.percentile(senders.waits[first:], n)) for n in (50, 99, 100)},
            "rss_mib": peak_mib(process),
        }

    gc.disable()
    async with senders:
        sending = asyncio.create_task(senders.send(requests, range(len(requests[0]))))
        result = await asyncio.to_thread(window)
        assert not sending.done(), "the seal took so long that the senders ran out of requests"
        senders.is_stopped = True
        await sending
    return result


def main(gpus=65_536):
    fleet, start = LargeFleet(gpus // 8), times.now() // HOUR * HOUR - HOUR
    with tempfile.TemporaryDirectory() as folder, FaultSite(folder) as site:
        site.data.mkdir()
        asyncio.run(fill(site.data, fleet, start))
        requests, _, due = current_requests(gpus // 8, LONGEST_SECONDS)
        time.sleep(max(0, due - times.now()) / 1e6)
        site.run_first(ONLY_WHEN_ASKED)
        senders = Senders(site.start_collector().url + wire.METRICS_PATH, site.token("agent"))
        print(json.dumps({"gpus": gpus} | asyncio.run(measure(site, senders, requests))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
