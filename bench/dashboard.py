"""The dashboard on a terminal, over a large simulated fleet that keeps reporting.

python -m bench.dashboard [MINUTES]
"""

import asyncio
import json
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np

from bench.fleet import LargeFleet
from bench.payloads import Payloads
from bench.terminal import Terminal
from fleetview_collector.ingest.writer import Writer
from fleetview_collector.store.db.database import Database
from fleetview_core.model import wire
from fleetview_core.model.facts import DEFAULT_INTERVAL
from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR, MINUTE, SECOND
from tests.rig.programs import COMMAND, Site, cpu_seconds, eventually

HOSTS = 2048

# Each key, what shows that it was taken, and what shows that the new screen has its data.
TOUR = (
    ("2", "Sort", "worst first"),
    *[("j", "›", None)] * 6,
    ("\r", "Hosts › gpu", "CUDA in"),
    *[("j", "›", None)] * 2,
    ("\r", "› GPU", "Temperature"),
    ("2", "Sort", "worst first"),
    *[("k", "›", None)] * 6,
    ("3", "Closed", "open incident"),
    *[("j", "›", None), ("k", "›", None)] * 2,
    ("4", "Filter", "Meaning"),
    ("5", "Compare", "by pool"),
    ("6", "Group", "GPU-hours lost"),
    ("?", "This screen", None),
    ("?", "Group", None),
    ("1", "Map", "% of GPUs usable"),
    ("[", "to ", " AT "),
    ("n", "to now", "data "),
)


def fill(data):
    """A week of incidents, and five minutes of full readings."""
    data.mkdir()
    fleet, database, start = LargeFleet(HOSTS), Database(data), times.now() - 5 * MINUTE
    writer = Writer(database)
    writer.commit(fleet.described(start - 7 * DAY))
    writer.commit(fleet.old_readings(start - 7 * DAY, start, 12 * HOUR) + fleet.trouble(start - 7 * DAY, start))
    for host in fleet.hosts[::200]:
        host.xid(start + MINUTE, 1, 119, "pid=7, name=python, Timeout waiting for RPC response from GSP")
    writer.commit(fleet.pending())
    for minute in range(5):
        writer.commit(fleet.minute(start + minute * MINUTE))
    database.close()


def keep_reporting(url, token):
    payloads = Payloads(LargeFleet(HOSTS))
    headers = {"Authorization": f"Bearer {token}", "Content-Type": wire.PROTOBUF, "Content-Encoding": "gzip"}

    async def host(session, number):
        due = time.monotonic() + number / HOSTS * DEFAULT_INTERVAL / SECOND
        for step in range(30, 10**9):
            await asyncio.sleep(due - time.monotonic())
            async with session.post(url + wire.METRICS_PATH, data=payloads.metrics(number, step, times.now())) as reply:
                await reply.read()
            due += DEFAULT_INTERVAL / SECOND

    async def everyone():
        async with aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=200)) as session:
            await asyncio.gather(*(host(session, number) for number in range(HOSTS)))

    asyncio.run(everyone())


def resident_mib(process):
    return round(int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024, 1)


def measure(site, minutes):
    first_paints, start_cpu, keys, key_cpu, filled, memory = [], [], [], [], [], []
    for _ in range(5):
        with Terminal(COMMAND, site.environment) as terminal:
            first_paints.append(terminal.seconds_until(f"of {HOSTS * 8:,} GPUs usable", "gsp-timeout")[-1])
            start_cpu.append(cpu_seconds(terminal.process))
    with Terminal(COMMAND, site.environment) as terminal:
        terminal.seconds_until("gsp-timeout")
        end = time.monotonic() + minutes * 60
        while time.monotonic() < end:
            for key, taken, loaded in TOUR:
                terminal.watch(0.3)
                terminal.press(key)
                seconds = terminal.seconds_until(*filter(None, (taken, loaded)))
                keys.append(seconds[0])
                key_cpu.append(terminal.cpu_until[0])
                filled += seconds[1:]
            memory.append(resident_mib(terminal.process))
    return {
        "gpus": HOSTS * 8,
        "first_paint_s": {"median": round(statistics.median(first_paints), 2), "max": round(max(first_paints), 2)},
        "first_paint_cpu_s": statistics.median(start_cpu),
        "keys": len(keys),
        "key_ms": {f"p{n}": round(1000 * np.percentile(keys, n)) for n in (50, 95, 100)},
        "key_cpu_ms": {f"p{n}": round(1000 * np.percentile(key_cpu, n)) for n in (50, 95, 100)},
        "new_screen_filled_ms": {f"p{n}": round(1000 * np.percentile(filled, n)) for n in (50, 95, 100)},
        "rss_mib_by_tenth": [max(part) for part in map(list, np.array_split(memory, 10)) if part],
    }


def main(minutes=10):
    with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
        fill(site.data)
        site.start_collector()
        arguments = (site.url, site.token("agent"))
        senders = multiprocessing.get_context("spawn").Process(target=keep_reporting, args=arguments)
        senders.start()
        try:
            eventually(lambda: site.client.status()["gpus"]["unknown"] == 0, timeout=300, step=2)
            site.client.analyze()
            print(json.dumps(measure(site, minutes)))
        finally:
            senders.kill()


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
