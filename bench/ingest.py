"""The same simulated agents' requests into fleetview and into VictoriaMetrics.

python -m bench.ingest [GPUS [MINUTES]]
"""

import asyncio
import gc
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np

from bench.fleet import LargeFleet
from bench.senders import Senders, record
from bench.terminal import Terminal
from bench.victoria import Victoria, program
from fleetview_collector.ingest.writer import Writer
from fleetview_collector.store.db.database import Database
from fleetview_core.catalog.metrics import METRICS
from fleetview_core.model import wire
from fleetview_core.model.facts import DEFAULT_INTERVAL
from fleetview_core.util import times
from fleetview_core.util.times import HOUR, SECOND
from tests.rig.programs import COMMAND, Site, cpu_seconds, peak_mib

# Both stores meet every series for the first time in these, which are not measured.
WARM_UP_SECONDS = 30
# VictoriaMetrics is waited for through these first, or it would still be behind with its index when measured.
INDEXING_STEPS = 2
# For catching up and for the two analyses and seals, on a slow machine too.
SPARE_SECONDS = 260
SIZE_HOSTS = 64
NOT_LIKE_FOR_LIKE = """Not like for like: VictoriaMetrics indexes any label, and acknowledges before it writes to disk.
fleetview has a fixed schema, acknowledges what is on disk, and also analyses and serves a dashboard meanwhile."""


def sealed_files(site):
    return [str(path) for path in site.data.glob("*/*/*.parquet") if ".rollup" not in path.name]


def check_sealed(site, sent):
    counts = " + ".join(f"count({metric.key})" for metric in METRICS)
    [(stored,)] = duckdb.execute(f"SELECT {counts} FROM read_parquet(?)", [sealed_files(site)]).fetchall()
    assert stored == sent, f"fleetview stored {stored:,} of {sent:,} points"


def check_victoria(victoria, sent):
    assert (stored := victoria.points()) == sent, f"VictoriaMetrics stored {stored:,} of {sent:,} points"


def start_collector(site, hosts, start):
    site.data.mkdir()
    database = Database(site.data)
    Writer(database).commit(LargeFleet(hosts).described(start))
    database.close()
    site.start_collector()
    return Senders(site.url + wire.METRICS_PATH, site.token("agent"))


async def measure(senders, requests, process, minutes, settle, wait=time.sleep, head_start=0):
    """From the end of one `settle` to the end of another, with the senders going on, so no work is left uncounted."""

    def mark():
        settle()
        return time.monotonic(), cpu_seconds(process), len(senders.waits), senders.refusals

    def window():
        began = time.monotonic()
        wait(WARM_UP_SECONDS)
        senders.wait_until_caught_up(wait)
        warm_up, first = time.monotonic() - began, mark()
        wait(minutes * 60)
        return warm_up, first, mark()

    # The senders' own pauses would count as the store's.
    gc.collect()
    gc.disable()
    async with senders:
        for step in range(head_start):
            await senders.send(requests, [step])
            await asyncio.to_thread(settle)
        sending = asyncio.create_task(senders.send(requests, range(head_start, len(requests[0]))))
        warm_up, first, last = await asyncio.to_thread(window)
        assert not sending.done(), "the store took so long that the senders ran out of requests"
        senders.is_stopped = True
        await sending
    gc.enable()
    seconds, cpu, count, refusals = np.subtract(last, first).tolist()
    return {
        "seconds": round(seconds),
        "requests": round(count),
        "cpu_seconds": round(cpu, 1),
        "ack_ms": {f"p{n}": round(1000 * np.percentile(senders.waits[first[2] : last[2]], n)) for n in (50, 99, 100)},
        "warm_up_seconds": round(warm_up),
        "slowest_warm_up_ack_ms": round(1000 * max(senders.waits[: first[2]])),
        "refusals": round(refusals),
        "rss_mib": peak_mib(process),
    }


def current_requests(hosts, seconds):
    """Also the points in one, and when the first is due: they must be current when they are sent."""
    steps, began = round(seconds * SECOND / DEFAULT_INTERVAL), times.now()
    record(hosts, 1, began)
    start = times.now() + (times.now() - began) + hosts * steps * 300
    return *record(hosts, steps, start), start


def speed(folder, hosts, minutes):
    requests, points, start = current_requests(hosts, WARM_UP_SECONDS + minutes * 60 + SPARE_SECONDS)
    with Site(folder / "speed") as site:
        senders, usable = start_collector(site, hosts, times.now()), []
        time.sleep(max(0, start - times.now()) / 1e6)
        print(f"The readings are sent {(times.now() - start) / 1e6:.0f} s after their time.", flush=True)

        def settle():
            site.client.analyze()
            site.client.seal()
            usable.append(site.client.status()["gpus"]["available"])

        with Terminal(COMMAND, site.environment) as dashboard:
            ours = asyncio.run(measure(senders, requests, site.collector.process, minutes, settle, dashboard.watch))
            assert dashboard.process.poll() is None, "the dashboard ended"
        print("fleetview:", json.dumps(ours), flush=True)
        assert usable[-1] == hosts * 8, f"status showed {usable[-1]:,} GPUs as usable"
        site.client.seal()
        check_sealed(site, len(senders.waits) * points)
    with Victoria(folder / "speed-victoria") as victoria:
        senders = Senders(victoria.intake)
        theirs = asyncio.run(
            measure(senders, requests, victoria.process, minutes, victoria.flush, head_start=INDEXING_STEPS)
        )
        print("VictoriaMetrics:", json.dumps(theirs), flush=True)
        victoria.flush()
        check_victoria(victoria, len(senders.waits) * points)
    return ours, [one["requests"] * points / one["cpu_seconds"] for one in (ours, theirs)]


async def flood(senders, requests):
    """Requests join end to end, as a backlog's do. A few hosts at a time, so that none is asked to wait."""
    async with senders:
        for step, first in itertools.product(range(0, len(requests[0]), 30), range(0, len(requests), 16)):
            joined = [[b"".join(own[step : step + 30])] for own in requests[first : first + 16]]
            await senders.send(joined, [0], is_paced=False)


def size(folder):
    """A whole hour, since that is what a sealed file holds. Rollups count too."""
    start = times.now() // HOUR * HOUR - HOUR
    requests, points = record(SIZE_HOSTS, HOUR // DEFAULT_INTERVAL, start)
    sent = SIZE_HOSTS * len(requests[0]) * points
    with Site(folder / "size") as site:
        asyncio.run(flood(start_collector(site, SIZE_HOSTS, start), requests))
        site.client.seal()
        check_sealed(site, sent)
        ours = sum(path.stat().st_size for path in site.data.glob("*/*/*.parquet")) / sent
        columns = duckdb.execute(
            "SELECT path_in_schema, sum(total_compressed_size) FROM parquet_metadata(?) GROUP BY 1 ORDER BY 2 DESC",
            [sealed_files(site)],
        )
        print("Bytes by column:", ", ".join(f"{name} {count:,}" for name, count in columns.fetchall()))
    with Victoria(folder / "size-victoria") as victoria:
        asyncio.run(flood(Senders(victoria.intake), requests))
        victoria.flush()
        victoria.merge()
        check_victoria(victoria, sent)
        data, index = (victoria.total(f'vm_data_size_bytes{{type="{part}/') / sent for part in ("storage", "indexdb"))
    print(f"Bytes a point, of {sent:,}: fleetview {ours:.2f}; VictoriaMetrics {data:.2f}, and {index:.2f} of index")
    return ours


def main(gpus=65_536, minutes=2):
    program()
    with tempfile.TemporaryDirectory() as folder:
        bytes_per_point = size(Path(folder))
        ours, (rate, their_rate) = speed(Path(folder), gpus // 8, minutes)
    print(NOT_LIKE_FOR_LIKE)
    result = {
        "gpus": gpus,
        "points_per_cpu_second": round(rate),
        "ratio_to_victoriametrics": round(rate / their_rate, 2),
        "bytes_per_point": round(bytes_per_point, 2),
        "ack_p99_ms": ours["ack_ms"]["p99"],
        "rss_mib": ours["rss_mib"],
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
