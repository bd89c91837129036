"""The API's answers over a simulated fleet that keeps reporting. Every GPU has a sparse month; some have a full day.

python -m bench.api_latency
"""

import json
import multiprocessing
import tempfile
import time

import numpy as np

from bench.dashboard import HOSTS, keep_reporting
from bench.fleet import LargeFleet
from fleetview_collector.ingest.writer import Writer
from fleetview_collector.store.db.database import Database
from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR
from tests.rig.programs import Site, eventually

# Nearly one shard. A GPU's query opens no other shard's files.
DETAILED_HOSTS = 112
CALLS = 200


def fill(data):
    data.mkdir()
    fleet, database, end = LargeFleet(HOSTS), Database(data), times.now()
    writer, start, yesterday = Writer(database), end - 30 * DAY, end - DAY
    writer.commit(fleet.described(start))
    writer.commit(fleet.old_readings(start, yesterday, DAY) + fleet.trouble(start, end))
    writer.commit(fleet.old_readings(yesterday, end, 12 * HOUR)[DETAILED_HOSTS:])
    for hour in range(yesterday, end, HOUR):
        writer.commit(fleet.hour(hour, DETAILED_HOSTS))
    database.close()


def milliseconds(call):
    taken = []
    for number in range(CALLS):
        time.sleep(0.2)
        began = time.perf_counter()
        call(number)
        taken.append(time.perf_counter() - began)
    return {f"p{n}": round(1000 * np.percentile(taken, n)) for n in (50, 95)}


def main():
    with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
        fill(site.data)
        client = site.start_collector().client
        client.seal()
        senders = multiprocessing.get_context("spawn").Process(
            target=keep_reporting, args=(site.url, site.token("agent"))
        )
        senders.start()
        try:
            eventually(lambda: client.status()["gpus"]["unknown"] == 0, timeout=300, step=2)
            client.analyze()
            cards = [
                (host.name, host.cards[n % 8].identity.id) for n, host in enumerate(LargeFleet(DETAILED_HOSTS).hosts)
            ]
            calls = {
                "status_ms": lambda _: client.status(),
                "one_gpu_24h_ms": lambda n: client.series(*cards[n % len(cards)], since="24h"),
                "availability_30d_ms": lambda _: client.availability(since="30d"),
            }
            print(json.dumps({"gpus": HOSTS * 8} | {name: milliseconds(call) for name, call in calls.items()}))
        finally:
            senders.kill()


if __name__ == "__main__":
    main()
