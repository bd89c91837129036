"""What archiving costs a collector, and what reading the archive again costs a Dask worker, as history grows tenfold.

python -m bench.archive [GPUS [HOURS]]
"""

import json
import sys
import tempfile
import threading
import time
from pathlib import Path

from bench.fleet import LargeFleet
from fleetview_collector.ingest.writer import Writer
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.samples import sealing, state_runs
from fleetview_core.util import times
from fleetview_core.util.times import HOUR
from tests.rig.dask_cluster import DaskCluster
from tests.rig.programs import Site, cpu_seconds, peak_mib


def fill(data, gpus, hours):
    """Sealed hour by hour, as a live collector's are. Returns the first hour's start."""
    data.mkdir()
    fleet, database, end = LargeFleet(gpus), Database(data), times.now() // HOUR * HOUR
    writer, start = Writer(database), end - hours * HOUR
    writer.commit(fleet.described(start))
    for hour in range(start, end, HOUR):
        writer.commit(fleet.played(hour, hour + HOUR))
        state_runs.update(database, cursor := database.cursor(), writer.store.snapshot.position)
        sealing.freeze(cursor)
        sealing.seal(database, cursor, threading.Event())
    database.close()
    return start


def reading(site, url, until):
    with DaskCluster(site.folder / f"dask-{until}", site.environment, workers=1) as cluster:
        worker = cluster.workers["worker0"].process
        before, began = cpu_seconds(worker), time.monotonic()
        flags = ("--archive", url, "--scheduler", cluster.address, "--until", times.to_iso(until - 1))
        found = site.json("analyze", *flags)
        site.json("report", *flags)
        return {
            "readings": found["readings"],
            "seconds": round(time.monotonic() - began, 1),
            "worker_cpu_seconds": round(cpu_seconds(worker) - before, 1),
            "worker_peak_mib": peak_mib(worker),
        }


def main(gpus=864, hours=3):
    with tempfile.TemporaryDirectory() as folder, Site(folder) as site:
        start, archive = fill(site.data, gpus, 10 * hours), Path(folder, "archive")
        site.start_collector("--archive", archive, "--site", "east")
        before = cpu_seconds(site.collector.process)
        site.client.archive_sync()
        uploading = cpu_seconds(site.collector.process) - before
        site.collector.stop()
        short, long = (reading(site, archive, start + length * HOUR) for length in (hours, 10 * hours))
        size = sum(path.stat().st_size for path in archive.glob("v1/samples/*/*/*"))
    result = {
        "gpus": gpus,
        "upload_cpu_seconds": round(uploading, 1),
        "bytes_per_reading": round(size / long["readings"], 1),
    }
    print(json.dumps(result | {f"{hours}_hours": short, f"{10 * hours}_hours": long}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
